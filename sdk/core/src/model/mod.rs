//! The Dataflow model: windows, triggers, panes, combiners and the batches (like Beam's bundles) in
//! which elements travel.
//!
//! The code in this module is pure: it contains no operator, reads no clock and does no I/O.

pub mod batch;
pub mod combine;
pub mod pane;
pub(crate) mod row_ref;
pub mod trigger;
pub mod window;
