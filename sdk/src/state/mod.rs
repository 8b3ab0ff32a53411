//! The containers in which operators keep keyed state and timers.

mod table;
mod timers;
mod window_map;
mod windowed;

pub(crate) use table::{Lookup, Slot};
pub(crate) use timers::Timers;
pub(crate) use window_map::WindowMap;
pub(crate) use windowed::Windowed;
