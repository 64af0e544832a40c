//! `tail`.

use anyhow::Result;
use clap::Args;
use tapebus::Happening;

use crate::cli::options::{Global, share, unless_interrupted};

#[derive(Args)]
pub struct Tail {
    /// Go on from this cursor; 0 is the oldest that history holds [default: now]
    #[arg(long, value_name = "CURSOR")]
    after: Option<u64>,
    /// End on catching up
    #[arg(long)]
    no_follow: bool,
}

impl Tail {
    pub async fn run(self, global: &Global) -> Result<()> {
        let bus = global.open().await?;
        let head = bus.events(None).await?.cursor;
        let mut cursor = self.after.unwrap_or(head);
        // While we hold the directory, nothing could happen unless others can reach it through us.
        let _server = if self.no_follow { None } else { share(&bus).await };
        let following = async {
            while !self.no_follow || cursor < head {
                let page = bus.follow(cursor).await?;
                page.events.iter().try_for_each(|event| global.print(event, describe))?;
                cursor = page.cursor;
            }
            anyhow::Ok(())
        };
        unless_interrupted(following).await?.unwrap_or(Ok(()))
    }
}

fn describe(event: &Happening) -> Vec<String> {
    let about = [
        event.id.clone(),
        event.target.as_ref().map(|target| format!("to {target}")),
        event.agent.as_ref().map(|agent| format!("agent {agent}")),
    ];
    vec![format!(
        "{:.3}  {:<11} {}",
        event.at,
        event.event,
        about.into_iter().flatten().collect::<Vec<_>>().join("  ")
    )]
}
