//! Helpers for a thread that reads blocking input and feeds it through a channel to a stage. A
//! *stage* is a chain of fused steps that runs on one thread, and must not block.

use std::future::poll_fn;

use futures::channel::mpsc::Sender;
use futures::executor::block_on;
use panewise_sdk::{Error, Result};

/// Starts a detached reader thread.
pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new()
        .name("panewise-reader".into())
        .spawn(work);
    thread
        .map(drop)
        .map_err(|error| Error::failed(format_args!("cannot start a thread to read with: {error}")))
}

/// Blocks until the channel can take an item. Returns false if the channel is closed.
///
/// Call this before fetching an item. An item that was fetched first would be lost if the full
/// channel were then closed.
pub(crate) fn wait_for_room<T>(sender: &mut Sender<T>) -> bool {
    block_on(poll_fn(|cx| sender.poll_ready(cx))).is_ok()
}
