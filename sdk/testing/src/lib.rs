//! The test kit: runs a script through a transform on every local runner, and shows its panes.
//!
//! A *script* is a pipeline's input as a list of elements, watermarks and advances of processing
//! time. All time comes from the script, so no test sleeps. The *local runners* are `direct`,
//! `microbatch` and `streaming`, which each use one process.
//!
//! ```
//! use panewise::prelude::*;
//!
//! fn totals(points: PCollection<(char, i64)>) -> PCollection<(char, i64)> {
//!     let window = Window::fixed(mins(2)).allowed_lateness(hours(1)).retracting();
//!     points.window_into(window).sum_per_key()
//! }
//!
//! let points = TestStream::new()
//!     .element(('a', 3), at("12:00"))
//!     .watermark(at("12:02"))
//!     .element(('a', 2), at("12:01"));
//! let transcript = points.panes_of(totals);
//! transcript.assert_timing(Timing::Late, [('a', 5)]);
//! println!("{transcript}"); // or `insta::assert_snapshot!(transcript)`
//! ```

mod connectors;
mod late_data;
mod panes_of;
mod script_run;
mod simulation;
mod text;
mod transcript;

// Linking this crate registers the local runners.
use panewise_local as _;

pub use connectors::{check_sink, check_source};
pub use late_data::{Counterexample, assert_survives_late_data, find_late_data_failure};
pub use panes_of::PanesOf;
// A `Sheet` is the data of a pane diagram. It has a `Cause` for each step of the script, and a
// `Line` for each `Entry`, which is a pane or a too-late element.
pub use panewise_diagram::{Cause, Entry, Line, Sheet, TimeStyle, picture};
pub use panewise_sdk::combine::check_laws;
pub use panewise_sdk::source::{Input, Inputs, Script, ScriptStep, TestStream, at};
pub use simulation::{Simulated, simulate, simulate_cluster};
pub use transcript::Transcript;
