//! A queue on NATS JetStream with file storage, at its default of confirming before it syncs.

use anyhow::{Result, anyhow};
use async_nats::jetstream::{self, consumer, stream};
use futures_util::StreamExt;

use crate::workload::Queue;

pub struct Nats {
    jetstream: jetstream::Context,
    stream: stream::Stream,
}

impl Nats {
    pub async fn connect(address: &str) -> Result<Self> {
        let jetstream = jetstream::new(async_nats::connect(address).await?);
        let stream = jetstream
            .create_stream(stream::Config {
                name: "work".into(),
                subjects: vec!["work".into()],
                ..Default::default()
            })
            .await?;
        Ok(Self { jetstream, stream })
    }
}

impl Queue for Nats {
    type Job = jetstream::Message;

    async fn publish(&self, _: Option<String>, payload: String) -> Result<()> {
        Ok(self.jetstream.publish("work", payload.into()).await?.await.map(drop)?)
    }

    async fn subscribe(
        &self,
        handlers: u32,
    ) -> Result<impl AsyncFnMut() -> Option<Self::Job> + 'static> {
        let config = consumer::pull::Config {
            durable_name: Some("handlers".into()),
            max_ack_pending: handlers.into(),
            ..Default::default()
        };
        let mut messages = self
            .stream
            .create_consumer(config)
            .await?
            .stream()
            .max_messages_per_batch(4096)
            .messages()
            .await?;
        Ok(async move || messages.next().await?.ok())
    }

    fn payload(job: &Self::Job) -> &str {
        str::from_utf8(&job.payload).expect("payloads are text")
    }

    async fn complete(&self, job: Self::Job) -> Result<()> {
        job.double_ack().await.map_err(|error| anyhow!(error))
    }
}
