//! The session that `tapebus work` and `tapebus replay` give a program on its standard input and output.

use std::io::{self, Write};
use std::os::fd::AsFd;

use futures_util::{StreamExt, sink, stream};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio_tungstenite::tungstenite::Message as Packet;

use super::packets::Socket;
use crate::message::{AGENT_VARIABLE, Error, Result, SESSION_VARIABLE};

/// Takes the pipes over if they are a session, and says which agent that is for.
///
/// The variable names the pipe itself, since the programs that an agent starts inherit variables too.
pub(super) fn claim() -> Result<Option<(String, Socket)>> {
    let input = rustix::fs::fstat(io::stdin()).ok().map(|stat| stat.st_ino.to_string());
    if input.is_none() || std::env::var(SESSION_VARIABLE).ok() != input {
        return Ok(None);
    }
    let (input, output) =
        take_over().map_err(|error| Error::io("take over standard input and output", error))?;
    let sink = sink::unfold(output, async |mut output, packet: Packet| {
        output.write_all(&packet.into_data()).await?;
        Ok(output)
    });
    let stream =
        stream::try_unfold(BufReader::with_capacity(1 << 16, input).lines(), async |mut lines| {
            Ok(lines.next_line().await?.map(|line| (Packet::text(line), lines)))
        });
    Ok(Some((
        std::env::var(AGENT_VARIABLE).unwrap_or_default(),
        (Box::pin(sink), stream.fuse().boxed()),
    )))
}

/// From here on, what the program prints goes to standard error, and cannot land inside a frame.
fn take_over() -> io::Result<(pipe::Receiver, pipe::Sender)> {
    // It may have printed half a line, which would swallow the first frame.
    writeln!(io::stdout())?;
    let input = pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let output = pipe::Sender::from_owned_fd(io::stdout().as_fd().try_clone_to_owned()?)?;
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    rustix::stdio::dup2_stdout(io::stderr())?;
    Ok((input, output))
}
