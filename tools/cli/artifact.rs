use std::io::{IsTerminal, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use tapebus::{Attachment, json};

use crate::cli::options::Global;

#[derive(Subcommand)]
pub enum Artifact {
    /// Store a file's content under a name
    Put {
        /// The name. It is a key, never a path
        name: String,
        /// The content [default: standard input]
        file: Option<PathBuf>,
        /// Let only agents with this capability or role read it; may be repeated
        #[arg(long, value_name = "NAME")]
        access: Vec<String>,
        /// Let only this scope's members read it, and free the name when the scope closes
        #[arg(long, value_name = "ID")]
        scope: Option<String>,
    },
    /// Write an artifact's content to standard output
    Get {
        /// Its name or reference
        name: String,
        /// The content that a message pinned [default: the present one]
        #[arg(long = "pinned", value_name = "VERSION")]
        version: Option<String>,
    },
    /// Free a name; messages that pinned its content can still read that
    Delete {
        /// Its name or reference
        name: String,
    },
}

impl Artifact {
    pub async fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Put { name, file, access, scope } => {
                let mut artifact = tapebus::Artifact::from(name);
                (artifact.access_scope, artifact.scope_id) = (access, scope);
                let path = file.unwrap_or_else(|| "/dev/stdin".into());
                let content = tokio::fs::File::open(&path)
                    .await
                    .with_context(|| format!("cannot open {}", path.display()))?;
                let bus = global.open_or_create().await?;
                let (bytes, limit) =
                    (content.metadata().await?.len(), bus.settings().max_artifact_bytes);
                ensure!(
                    bytes <= limit,
                    "the size of {} is {bytes}, past the limit of {limit} (max_artifact_bytes)",
                    path.display()
                );
                let stored = bus.put_artifact(artifact, content).await?;
                global.print(&stored, |stored| {
                    vec![format!(
                        "{}  {} bytes",
                        stored.reference,
                        stored.bytes.unwrap_or_default()
                    )]
                })?;
            }
            Self::Get { name, version } => {
                ensure!(
                    !stdout().is_terminal(),
                    "the content may be binary; send it to a file or a pipe"
                );
                let mut artifact = Attachment::new(&name);
                artifact.version = version;
                global.open().await?.read_artifact(&artifact, tokio::io::stdout()).await?;
            }
            Self::Delete { name } => {
                global.open().await?.delete_artifact(&name).await?;
                global.print(&json!({"deleted": name}), |_| vec![format!("deleted {name}")])?;
            }
        }
        Ok(())
    }
}
