//! A sink that waits until the server has taken each batch, so that a checkpoint never covers a message that could be lost.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use panewise_sdk::batch::Batch;
use panewise_sdk::checkpoint::{Attempt, Notifier};
use panewise_sdk::sink::{Publish, Sink, SinkInfo, Writer};
use panewise_sdk::{Element, Result};

use super::{Messages, Publisher, Rejection};
use crate::codec::Encode;
use crate::rejects::{Rejects, message_text};
use crate::service::{Address, PATIENCE, TIMEOUT, Url, block_on, persist};

type Topic<T> = Option<Arc<dyn Fn(&T) -> String + Send + Sync>>;

/// Sends each element to a server at once, so a crash or a lost connection may repeat some. Use it as `MqttSink`, `AmqpSink` or
/// `TcpSink`.
#[must_use = "pass it to `write`"]
pub struct Publication<B, T> {
    url: Url,
    codec: Arc<dyn Encode<T>>,
    topic: Topic<T>,
    protocol: PhantomData<fn() -> B>,
}

impl<B: Publisher, T> Publication<B, T> {
    /// Sends to where the URL says, as `codec` writes.
    pub fn new(url: impl Into<String>, codec: impl Encode<T>) -> Self {
        Self {
            url: Url::new(url, B::DIALECT),
            codec: Arc::new(codec),
            topic: None,
            protocol: PhantomData,
        }
    }

    /// Gives each message a topic or routing key of its own.
    pub fn topic(self, topic: impl Fn(&T) -> String + Send + Sync + 'static) -> Self {
        Self {
            topic: Some(Arc::new(topic)),
            ..self
        }
    }
}

impl<B: Publisher, T: 'static> Publish for Publication<B, T> {}

impl<B: Publisher, T: Element> Sink<T> for Publication<B, T> {
    fn info(&self) -> SinkInfo {
        let mut info = SinkInfo::default();
        info.may_lose = !B::CONFIRMS;
        info.address = Some(self.url.names());
        info
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        let address = self.url.parse()?;
        let connection = Some(block_on(async || {
            address.in_time(B::connect(&address)).await
        })?);
        let (codec, topic, notify) = (
            Arc::clone(&self.codec),
            self.topic.clone(),
            attempt.notify.clone(),
        );
        Ok(Box::new(Sending::<B, T> {
            address,
            connection,
            codec,
            topic,
            notify,
            rejects: Rejects::new(attempt),
        }))
    }
}

struct Sending<B, T> {
    address: Address,
    connection: Option<B>,
    codec: Arc<dyn Encode<T>>,
    topic: Topic<T>,
    notify: Notifier,
    rejects: Rejects,
}

impl<B: Publisher, T: 'static> Writer<T> for Sending<B, T> {
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        let mut messages = Vec::new();
        for element in &batch.values {
            let topic = self
                .topic
                .as_ref()
                .map_or_else(|| B::topic(&self.address).into(), |topic| topic(element));
            let mut payload = Vec::new();
            match self.codec.encode(&topic, element, &mut payload) {
                Ok(()) => messages.push((topic, payload)),
                Err(error) => self.rejects.add_unencoded(
                    format!("`{topic}`"),
                    self.codec.show(element),
                    error,
                )?,
            }
        }
        for Rejection {
            topic,
            payload,
            error,
            is_about_topic,
        } in self.publish(messages)?
        {
            // A topic that all messages share is a mistake in the job.
            if is_about_topic && self.topic.is_none() {
                return Err(error);
            }
            self.rejects
                .add(format!("`{topic}`"), message_text(&payload), &error)?;
        }
        self.rejects.report()
    }
}

impl<B: Publisher, T> Sending<B, T> {
    /// Waits until the server has taken the messages, and returns those that it rejects.
    fn publish(&mut self, mut messages: Messages) -> Result<Vec<Rejection>> {
        let (address, notify) = (&self.address, &self.notify);
        let mut rejected = Vec::new();
        if messages.is_empty() {
            return Ok(rejected);
        }
        let mut idle = self.connection.take();
        self.connection = Some(persist(&**notify, || {
            block_on(async || {
                loop {
                    let mut connection = match idle.take() {
                        Some(idle) => idle,
                        None => address.in_time(B::connect(address)).await?,
                    };
                    let overdue = async {
                        tokio::time::sleep(TIMEOUT * 2).await;
                        notify(&format!("messages wait for {address}"));
                        tokio::time::sleep(PATIENCE).await;
                    };
                    let known = rejected.len();
                    let published = tokio::select! {
                        published = connection.publish(address, &mut messages, &mut rejected) => published,
                        () = overdue => Err(address.unreachable("it takes no messages")),
                    };
                    // A server that ends the connection over one message is not away.
                    if published.is_ok() || rejected.len() == known {
                        return published.map(|()| connection);
                    }
                }
            })
        })?);
        Ok(rejected)
    }
}

impl<B, T> fmt::Debug for Publication<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publication")
            .field("url", &self.url)
            .finish_non_exhaustive()
    }
}
