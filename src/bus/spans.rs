//! `tracing` spans, with OpenTelemetry's names for messaging. They hold no payload and no token.

use tracing::Span;
use tracing::field::Empty;

use super::Delivery;
use crate::message::Message;

macro_rules! span {
    ($operation:literal, $kind:literal, $message:expr, $($more:tt)*) => {
        tracing::info_span!(
            $operation,
            otel.name = format_args!(concat!($operation, " {}"), $message.target.name),
            otel.kind = $kind,
            messaging.system = "tapebus",
            messaging.operation.name = $operation,
            messaging.operation.type = $operation,
            messaging.destination.name = $message.target.name,
            messaging.message.id = $message.id,
            messaging.message.body.size = $message.payload.size(),
            messaging.message.conversation_id = $message.context_ref.as_ref().map(|context| &context.conversation_id),
            tapebus.message.type = &*$message.kind,
            tapebus.trace_id = $message.trace_id,
            traceparent = $message.tags.get("traceparent"),
            $($more)*
        )
    };
}

/// Marks the handing of a message to the bus.
pub(super) fn sending(message: &Message) -> Span {
    span!("send", "producer", message,)
}

impl Delivery {
    /// A span for the work on this message or step, for a loop of your own. Record `error.type` on it
    /// if that fails. The harness does both.
    pub fn span(&self) -> Span {
        span!("process", "consumer", self.message(), tapebus.attempt = self.attempt(), error.type = Empty)
    }
}
