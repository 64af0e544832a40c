//! A durable queue on Redis Streams. Calls share a connection that pipelines them, and each read
//! takes as many messages as there are free handlers.

use std::sync::Arc;

use anyhow::{Context, Result};
use redis::aio::MultiplexedConnection;
use redis::streams::{StreamReadOptions, StreamReadReply};
use redis::{AsyncCommands, AsyncConnectionConfig, Client};
use tokio::sync::{Semaphore, mpsc};

use crate::workload::Queue;

pub struct Redis {
    calls: MultiplexedConnection,
    /// A blocking read needs a connection to itself.
    reads: MultiplexedConnection,
    free: Arc<Semaphore>,
}

impl Redis {
    pub async fn connect(address: &str) -> Result<Self> {
        let (client, patient) = (
            Client::open(format!("redis://{address}"))?,
            AsyncConnectionConfig::new().set_response_timeout(None).set_pipeline_buffer_size(4096),
        );
        let client = Client::open(
            client
                .get_connection_info()
                .clone()
                .set_tcp_settings(redis::io::tcp::TcpSettings::default().set_nodelay(true)),
        )?;
        let connect = || client.get_multiplexed_async_connection_with_config(&patient);
        let (mut calls, reads) = (connect().await?, connect().await?);
        let () = calls.xgroup_create_mkstream("work", "handlers", "$").await?;
        Ok(Self { calls, reads, free: Arc::new(Semaphore::new(0)) })
    }
}

impl Queue for Redis {
    /// The entry's id, and its payload.
    type Job = (String, String);

    async fn publish(&self, _: Option<String>, payload: String) -> Result<()> {
        Ok(self.calls.clone().xadd::<_, _, _, _, ()>("work", "*", &[("payload", payload)]).await?)
    }

    async fn subscribe(
        &self,
        handlers: u32,
    ) -> Result<impl AsyncFnMut() -> Option<Self::Job> + 'static> {
        let ((jobs, mut inbox), mut reads, free) =
            (mpsc::unbounded_channel(), self.reads.clone(), self.free.clone());
        free.add_permits(handlers as usize);
        tokio::spawn(async move {
            while free.acquire().await.is_ok() {
                let options = StreamReadOptions::default()
                    .group("handlers", "all")
                    .count(free.available_permits())
                    .block(0);
                let read: StreamReadReply =
                    reads.xread_options(&["work"], &[">"], &options).await?;
                for entry in read.keys.into_iter().flat_map(|stream| stream.ids) {
                    free.forget_permits(1);
                    let payload = entry.get("payload").context("no payload")?;
                    jobs.send((entry.id, payload))?;
                }
            }
            anyhow::Ok(())
        });
        Ok(async move || inbox.recv().await)
    }

    fn payload(job: &Self::Job) -> &str {
        &job.1
    }

    /// The slot is free once the ack is on its way, as it is on the bus, so that both can share a sync.
    async fn complete(&self, job: Self::Job) -> Result<()> {
        self.free.add_permits(1);
        Ok(self.calls.clone().xack::<_, _, _, ()>("work", "handlers", &[job.0]).await?)
    }
}
