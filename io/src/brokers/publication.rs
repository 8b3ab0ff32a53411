//! The sink for brokers and sockets. It sends each batch of elements, and waits until the server
//! has accepted the batch, so that a checkpoint never covers a message that could still be lost.
//! TCP is the exception, because it has no confirmations.
//!
//! A message that cannot be encoded, or that the server will never accept, goes to the sink's
//! *rejects* (dead letters). An *attempt* is one run of the job, from a start or a restore until it
//! ends or fails.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use panewise_sdk::batch::Batch;
use panewise_sdk::checkpoint::{Attempt, Notifier};
use panewise_sdk::sink::{Publish, Sink, SinkInfo, Writer};
use panewise_sdk::{Element, Result};

use super::{Message, Publisher, Rejection};
use crate::codec::Encode;
use crate::rejects::{Rejects, message_text};
use crate::service::{Address, MAX_OUTAGE, REQUEST_TIMEOUT, Url, block_on, retry};

/// A function that chooses the topic for an element.
type TopicFn<T> = Arc<dyn Fn(&T) -> String + Send + Sync>;

/// A sink that sends each element to a server immediately, so a crash or a lost connection may
/// repeat some elements. Use it as `MqttSink`, `AmqpSink` or `TcpSink`.
///
/// `P` is the protocol, and `T` is the type of the elements.
#[must_use = "pass it to `write`"]
pub struct Publication<P, T> {
    url: Url,
    codec: Arc<dyn Encode<T>>,
    topic: Option<TopicFn<T>>,
    protocol: PhantomData<fn() -> P>,
}

impl<P: Publisher, T> Publication<P, T> {
    /// Creates a sink that encodes elements with `codec`, and sends them to the URL.
    pub fn new(url: impl Into<String>, codec: impl Encode<T>) -> Self {
        Self {
            url: Url::new(url, P::URL_SYNTAX),
            codec: Arc::new(codec),
            topic: None,
            protocol: PhantomData,
        }
    }

    /// Chooses the topic or routing key for each message.
    pub fn topic(self, topic: impl Fn(&T) -> String + Send + Sync + 'static) -> Self {
        Self {
            topic: Some(Arc::new(topic)),
            ..self
        }
    }
}

// `Publish` is the SDK's trait for committing output at checkpoints. This sink holds nothing back
// for a commit, so the defaults do nothing.
impl<P: Publisher, T: 'static> Publish for Publication<P, T> {}

impl<P: Publisher, T: Element> Sink<T> for Publication<P, T> {
    fn info(&self) -> SinkInfo {
        let mut info = SinkInfo::default();
        // Output can be lost if the protocol's server does not confirm messages. `address` names
        // the topic or queue, and must not change if a finished job is run again on its
        // checkpoints.
        info.may_lose = !P::CONFIRMS;
        info.address = Some(self.url.resource_name());
        info
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        let address = self.url.parse()?;
        let publisher = block_on(async || address.with_timeout(P::connect(&address)).await)?;
        Ok(Box::new(PublicationWriter::<P, T> {
            address,
            publisher: Some(publisher),
            codec: Arc::clone(&self.codec),
            topic: self.topic.clone(),
            notify: attempt.notify.clone(),
            rejects: Rejects::new(attempt),
        }))
    }
}

/// One worker thread's writer, which has its own connection.
struct PublicationWriter<P, T> {
    address: Address,
    /// The open connection, or `None` if it has failed.
    publisher: Option<P>,
    codec: Arc<dyn Encode<T>>,
    topic: Option<TopicFn<T>>,
    /// The function that shows a notice to the person who operates the job.
    notify: Notifier,
    rejects: Rejects,
}

impl<P: Publisher, T: 'static> Writer<T> for PublicationWriter<P, T> {
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        let mut messages = Vec::new();
        for element in &batch.values {
            let topic = match &self.topic {
                Some(topic) => topic(element),
                None => P::default_topic(&self.address).into(),
            };
            let mut payload = Vec::new();
            match self.codec.encode(&topic, element, &mut payload) {
                Ok(()) => messages.push(Message { topic, payload }),
                Err(error) => {
                    let record = self.codec.show(element);
                    self.rejects
                        .add_unencoded(format!("`{topic}`"), record, error)?;
                }
            }
        }
        for rejection in self.publish(messages)? {
            // If the bad topic comes from the URL, all messages have it. The job then fails,
            // instead of sending every message to the rejects.
            if rejection.is_about_topic && self.topic.is_none() {
                return Err(rejection.error);
            }
            let Message { topic, payload } = rejection.message;
            self.rejects.add(
                format!("`{topic}`"),
                message_text(&payload),
                &rejection.error,
            )?;
        }
        // `report` passes on the rejects that this batch has added.
        self.rejects.report()
    }
}

impl<P: Publisher, T> PublicationWriter<P, T> {
    /// Sends the messages, reconnecting as needed, and returns those that the server rejects.
    fn publish(&mut self, mut messages: Vec<Message>) -> Result<Vec<Rejection>> {
        let mut rejected = Vec::new();
        if messages.is_empty() {
            return Ok(rejected);
        }
        let address = &self.address;
        let notify = &self.notify;
        let mut idle_publisher = self.publisher.take();
        let publisher = retry(&**notify, || {
            block_on(async || {
                loop {
                    let mut publisher = match idle_publisher.take() {
                        Some(publisher) => publisher,
                        None => address.with_timeout(P::connect(address)).await?,
                    };
                    // If the server is slow, the user first gets a notice. After a further
                    // `MAX_OUTAGE` (five minutes), the server counts as unreachable.
                    let timeout = async {
                        tokio::time::sleep(REQUEST_TIMEOUT * 2).await;
                        notify(&format!("messages wait for {address}"));
                        tokio::time::sleep(MAX_OUTAGE).await;
                    };
                    let rejected_before = rejected.len();
                    let result = tokio::select! {
                        result = publisher.publish(address, &mut messages, &mut rejected) => result,
                        () = timeout => Err(address.unreachable("the server takes no messages")),
                    };
                    match result {
                        Ok(()) => return Ok(publisher),
                        // The server has closed the connection because of a bad message. That is
                        // not an outage, so reconnect without a delay.
                        Err(_) if rejected.len() > rejected_before => {}
                        Err(error) => return Err(error),
                    }
                }
            })
        })?;
        self.publisher = Some(publisher);
        Ok(rejected)
    }
}

impl<P, T> fmt::Debug for Publication<P, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publication")
            .field("url", &self.url)
            .finish_non_exhaustive()
    }
}
