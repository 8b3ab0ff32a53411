//! Tables and SVG pictures of panes, for [Panewise](https://docs.rs/panewise)'s test kit, the web
//! page of a running job, and `panewise replay`, the command for trying out triggers.

mod axis;
mod canvas;
mod layout;
mod picture;
mod sheet;

pub use canvas::{clipped, escaped};
pub use picture::picture;
pub use sheet::{Cause, Entry, Line, Sheet, TimeStyle, short_time};
