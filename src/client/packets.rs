//! Batching lines into WebSocket packets, as both ends of a session do.

use std::collections::VecDeque;
use std::ops::Range;
use std::pin::Pin;

use futures_util::Sink;
use futures_util::stream::BoxStream;
use tokio_tungstenite::tungstenite::{Error, Message as Packet};

/// The two directions of a client's connection.
pub(super) type Socket =
    (Pin<Box<dyn Sink<Packet, Error = Error> + Send>>, BoxStream<'static, Result<Packet, Error>>);

/// Common clients refuse a packet of over 1 MiB, so batches stay well below that.
pub(crate) const PACKET_BYTES: usize = 256 << 10;

/// Each try at reading first clears this much memory, and each connection holds it.
pub(crate) const READ_BYTES: usize = 32 << 10;

/// Adds a line to the last packet, or starts another if it does not fit.
pub(crate) fn queue(packets: &mut VecDeque<String>, line: impl AsRef<str> + Into<String>) {
    let text = line.as_ref();
    match packets.back_mut().filter(|packet| packet.len() + text.len() <= PACKET_BYTES) {
        Some(packet) => packet.push_str(text),
        None => packets.push_back(line.into()),
    }
}

/// Where each line of a packet lies, apart from blank ones.
pub(crate) fn lines(packet: &(impl AsRef<[u8]> + ?Sized)) -> impl Iterator<Item = Range<usize>> {
    let (packet, mut start) = (packet.as_ref(), 0);
    let ends = memchr::memchr_iter(b'\n', packet).chain([packet.len()]);
    let lines = ends.map(move |end| std::mem::replace(&mut start, end + 1)..end);
    lines.filter(|line| !packet[line.clone()].trim_ascii().is_empty())
}
