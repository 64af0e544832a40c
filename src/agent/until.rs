use std::future::pending;
use std::time::Duration;

use tokio::sync::watch;

use crate::bus::Inbox;
use crate::message::Command;

/// When an agent stops of its own accord. It always stops when the bus closes.
#[derive(Clone, Debug, Default)]
pub struct Until {
    is_drained: bool,
    asked: Option<watch::Receiver<bool>>,
}

/// Asks agents to take no more work, and to stop once they have finished what they hold.
#[derive(Debug)]
pub struct Finish(watch::Sender<bool>);

impl Finish {
    /// Asks.
    pub fn ask(&self) {
        self.0.send_replace(true);
    }
}

impl Until {
    /// Only when the bus closes.
    pub const CLOSED: Self = Self { is_drained: false, asked: None };
    /// When no message that it could take is unfinished.
    pub const DRAINED: Self = Self { is_drained: true, asked: None };

    /// Or else when it is asked to finish.
    pub fn or_asked(self) -> (Self, Finish) {
        let (finish, asked) = watch::channel(false);
        (Self { asked: Some(asked), ..self }, Finish(finish))
    }

    /// Resolves once the agent will be given nothing more, and should stop when it holds nothing.
    pub(crate) fn reached(&self, inbox: &Inbox) -> impl Future<Output = ()> + use<> {
        let (Self { is_drained, asked }, drained, bus) =
            (self.clone(), inbox.drained(), inbox.bus().clone());
        let asked = async move {
            match asked {
                Some(mut asked) => asked.wait_for(|is_asked| *is_asked).await.is_ok(),
                None => false,
            }
        };
        async move {
            tokio::select! {
                Ok(()) = drained, if is_drained => {}
                true = asked => drop(bus.call(Command::Backoff { seconds: Duration::from_secs(3600).as_secs_f64() }).await),
                else => pending().await,
            }
        }
    }
}
