//! Hands blocking input from a thread of its own to a stage, which must not block.

use std::future::poll_fn;

use futures::channel::mpsc::Sender;
use futures::executor::block_on;
use panewise_sdk::{Error, Result};

pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new()
        .name("panewise-reader".into())
        .spawn(work);
    thread
        .map(drop)
        .map_err(|error| Error::failed(format_args!("cannot start a thread to read with: {error}")))
}

/// Blocks until the channel can take an item, and returns false if it is closed.
///
/// Fetch an item only after this, so that none waits in hand behind a full channel when that is closed.
pub(crate) fn wait_for_room<T>(sender: &mut Sender<T>) -> bool {
    block_on(poll_fn(|cx| sender.poll_ready(cx))).is_ok()
}
