//! Compiles and runs the examples in the manual.

#[doc = include_str!("../docs/writing-a-connector.md")]
mod writing_a_connector {}

#[cfg(feature = "table")]
#[doc = include_str!("../docs/tables.md")]
mod tables {}

macro_rules! pages {
    ($($page:ident)*) => {$(
        #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
        mod $page {}
    )*};
}

pages!(checkpoints embedding errors files flink joins monitoring patterns retractions running state testing transforms windows);
