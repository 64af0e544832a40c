use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Bus, expect_reply};
use crate::message::{Artifact, Attachment, Command, Data, Error, Part, Result};

impl Bus {
    /// Stores large or binary content under a name, a piece at a time, and returns the attachment
    /// that points at just this content. Equal content is stored once.
    pub async fn put_artifact(
        &self,
        artifact: impl Into<Artifact>,
        mut content: impl AsyncRead + Unpin,
    ) -> Result<Attachment> {
        let (artifact, mut parts, mut bytes) = (artifact.into(), Vec::new(), 0);
        self.settings.check_name("name", &artifact.name)?;
        loop {
            let mut data = Vec::new();
            let read = (&mut content).take(Data::PART_BYTES as u64).read_to_end(&mut data).await;
            bytes += read.map_err(|error| Error::io("read the artifact's content", error))? as u64;
            self.settings.check_artifact_size(bytes)?;
            if data.is_empty() {
                return expect_reply!(
                    self.call(Command::PutArtifact { artifact, parts }).await,
                    Attachment
                );
            }
            parts.push(expect_reply!(
                self.call(Command::PutPart { data: Data(data) }).await,
                Upload
            )?);
        }
    }

    /// Writes an artifact's content to `out`, a piece at a time. An attachment from a message gives
    /// the content that was pinned then, and [`Attachment::new`] what the name has now.
    pub async fn read_artifact(
        &self,
        artifact: &Attachment,
        mut out: impl AsyncWrite + Unpin,
    ) -> Result<Attachment> {
        let (mut artifact, failed) =
            (artifact.clone(), |error| Error::io("write the artifact's content", error));
        for number in 0.. {
            let part = self.read_part(artifact, number).await?;
            out.write_all(&part.data.0).await.map_err(failed)?;
            artifact = part.artifact;
            if number + 1 >= part.parts {
                break;
            }
        }
        out.flush().await.map(|()| artifact).map_err(failed)
    }

    /// One piece of an artifact, counted from 0.
    pub async fn read_part(&self, artifact: Attachment, part: u64) -> Result<Part> {
        expect_reply!(self.call(Command::ReadArtifact { artifact, part }).await, Part)
            .map(|part| *part)
    }

    /// Frees a name. Messages that pinned its content can still read that.
    pub async fn delete_artifact(&self, name: &str) -> Result<()> {
        expect_reply!(self.call(Command::DeleteArtifact { name: name.into() }).await, Done)
    }
}
