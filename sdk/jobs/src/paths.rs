//! The files that a job's steps have named, so that one which would read its own output can be refused at its line.

use std::path::PathBuf;

use panewise::io::would_read;
use panewise::sink::OutputFiles;

#[derive(Default)]
pub(crate) struct Paths {
    /// Each may be a pattern.
    pub(crate) inputs: Vec<PathBuf>,
    /// Each with the line of its step.
    pub(crate) outputs: Vec<(OutputFiles, usize)>,
}

impl Paths {
    /// The line of an output that is an input, or would be on the next run.
    pub(crate) fn overlap(&self) -> Option<usize> {
        let is_read = |output| {
            self.inputs
                .iter()
                .any(|input| would_read(&input.to_string_lossy(), output))
        };
        self.outputs
            .iter()
            .find(|(output, _)| is_read(output))
            .map(|&(_, line)| line)
    }
}
