//! The containers in which operators keep keyed state and timers.
//!
//! A [`Store`] combines a hash table of the keys in memory, a journal of changes for checkpoints,
//! and the *cold* keys that have been evicted to disk. Groupings (steps that group by key and
//! window) use a store through [`Windowed`], and the keyed operator (which runs user code with
//! state and timers, joins, and event-sequence patterns) uses a store through [`Entries`].

mod cold;
mod entries;
mod journal;
mod rows;
mod sorted_map;
mod store;
mod table;
mod timers;
mod window_map;
mod window_tree;
mod windowed;

pub(crate) use cold::ColdKeyInfo;
pub(crate) use entries::{Entries, Entry};
pub(crate) use rows::Rows;
pub(crate) use store::{Store, StoreConfig};
pub(crate) use table::{Lookup, Slot};
pub(crate) use timers::Timers;
pub(crate) use window_map::WindowMap;
pub(crate) use windowed::Windowed;

/// The number of keys that are looked up together ahead of their use, so that their cache misses
/// overlap. The number is small enough that the keys' entries are still in the CPU cache when they
/// are used.
pub(crate) const LOOK_AHEAD: usize = 256;
