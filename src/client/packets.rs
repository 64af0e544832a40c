//! Batching lines into WebSocket packets, as both ends of a session do.

use std::collections::VecDeque;
use std::pin::Pin;

use futures_util::Sink;
use futures_util::stream::BoxStream;
use tokio_tungstenite::tungstenite::{Error, Message as Packet};

/// The two directions of a client's connection.
pub(super) type Socket =
    (Pin<Box<dyn Sink<Packet, Error = Error> + Send>>, BoxStream<'static, Result<Packet, Error>>);

/// Common clients refuse a packet of over 1 MiB, so batches stay well below that.
pub(crate) const PACKET_BYTES: usize = 256 << 10;

/// Adds a line to the last packet, or starts another if it does not fit.
pub(crate) fn queue(packets: &mut VecDeque<String>, line: impl AsRef<str> + Into<String>) {
    let text = line.as_ref();
    match packets.back_mut().filter(|packet| packet.len() + text.len() <= PACKET_BYTES) {
        Some(packet) => packet.push_str(text),
        None => packets.push_back(line.into()),
    }
}
