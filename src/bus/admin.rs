//! Tokens, dead letters in bulk, the live feed, and checking or copying a bus that is running.

use std::path::Path;

use super::{Bus, expect_reply};
use crate::message::{Command, Filter, Grant, Happenings, Paging, Reply, Result, Token};
use crate::upkeep::{Backup, Verification};

impl Bus {
    /// Makes an access token for this namespace. Its secret is in the answer, and nowhere else.
    pub async fn create_token(&self, grant: Grant) -> Result<Token> {
        let secret = Token::secret()?;
        let token = expect_reply!(
            self.call(Command::AddToken { hash: Token::hash(&secret).to_hex(), grant }).await,
            Token
        )?;
        Ok(Token { secret: Some(secret), ..*token })
    }

    /// The tokens of every namespace, without their secrets.
    pub async fn tokens(&self) -> Result<Vec<Token>> {
        expect_reply!(self.call(Command::Tokens {}).await, Tokens)
    }

    /// Revokes a token, and ends its sessions.
    pub async fn revoke_token(&self, id: &str) -> Result<()> {
        expect_reply!(self.call(Command::RevokeToken { id: id.into() }).await, Done)
    }

    /// The ids of the dead letters that pass a filter.
    pub async fn dead_ids(&self, filter: Filter) -> Result<Vec<String>> {
        let paging = Paging { brief: true, ..Paging::default() };
        let (mut ids, mut scan) =
            (Vec::new(), self.search(Filter { dead: true, ..filter }, paging));
        while let Some(report) = scan.next().await? {
            ids.push(report.message.id);
        }
        Ok(ids)
    }

    /// [Redrives](Bus::redrive) the dead letters that pass a filter, and returns their ids. If some
    /// are refused, the rest are still redriven, and the first refusal is the error.
    pub async fn redrive_all(&self, filter: Filter) -> Result<Vec<String>> {
        let ids = self.dead_ids(filter).await?;
        let answers = self.call_each(&ids, |id| Command::Redrive { id }).await;
        answers.into_iter().try_for_each(|answer| answer.map(drop)).map(|()| ids)
    }

    /// Runs a command for each id, sharing syncs, and gives the answers in the same order.
    pub async fn call_each(
        &self,
        ids: &[String],
        command: impl Fn(String) -> Command,
    ) -> Vec<Result<Reply>> {
        let (mut pending, mut answers) = (Vec::new(), Vec::new());
        for id in ids {
            pending.push(self.submit(command(id.clone())).await);
        }
        for answer in pending {
            answers.push(answer.await);
        }
        answers
    }

    /// What has happened in this namespace since a cursor, waiting until the log has grown. There may
    /// be no events in what it has grown by.
    ///
    /// `None` answers at once with the present cursor, and 0 stands for the oldest that history holds.
    pub async fn events(&self, after: Option<u64>) -> Result<Happenings> {
        expect_reply!(self.call(Command::Events { after }).await, Happenings)
    }

    /// As [`Bus::events`], but news that the log has grown comes after a short pause, so that a busy bus
    /// is read in batches and not after every sync.
    pub async fn follow(&self, after: u64) -> Result<Happenings> {
        let page = self.events(Some(after)).await?;
        if page.cursor == after {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        Ok(page)
    }

    /// Checks every record that is confirmed. The index is checked as it is read, and in full by
    /// [`upkeep::verify`](crate::upkeep::verify) on a closed bus.
    pub async fn verify(&self) -> Result<Verification> {
        expect_reply!(self.call(Command::Verify {}).await, Result)?.parse()
    }

    /// As [`upkeep::backup`](crate::upkeep::backup), to an absolute path on the bus's own machine.
    pub async fn backup(&self, destination: impl AsRef<Path>) -> Result<Backup> {
        expect_reply!(
            self.call(Command::Backup { destination: destination.as_ref().into() }).await,
            Result
        )?
        .parse()
    }
}
