//! The containers in which operators keep keyed state and timers.

mod cold;
mod entries;
mod journal;
mod rows;
mod store;
mod table;
mod timers;
mod window_map;
mod windowed;

pub(crate) use cold::Ticket;
pub(crate) use entries::{Entries, Entry};
pub(crate) use rows::Rows;
pub(crate) use store::{Backing, Store};
pub(crate) use table::{Lookup, Slot};
pub(crate) use window_map::WindowMap;
pub(crate) use windowed::Windowed;

/// How many keys are looked up ahead. Their entries must still be in the cache when they are used.
pub(crate) const LOOK_AHEAD: usize = 256;
