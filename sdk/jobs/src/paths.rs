//! Tracks the files that a job file (a pipeline written in YAML) reads and writes. A job that would
//! read its own output fails validation, with the line of the step that writes that output.

use std::path::PathBuf;

use panewise::io::would_read;
use panewise::sink::OutputFiles;

/// The input and output paths of the steps that have been added to the pipeline so far.
#[derive(Default)]
pub(crate) struct JobPaths {
    /// The paths or glob patterns that the job reads.
    pub(crate) inputs: Vec<PathBuf>,
    pub(crate) outputs: Vec<OutputPath>,
}

/// A file or folder that a step writes.
pub(crate) struct OutputPath {
    pub(crate) files: OutputFiles,
    /// The line of the step in the job file.
    pub(crate) line: usize,
}

impl JobPaths {
    /// Returns the first output that is also an input, or that an input's path or glob pattern
    /// would match once the output has been written.
    pub(crate) fn first_output_that_is_read(&self) -> Option<&OutputPath> {
        self.outputs.iter().find(|output| {
            self.inputs
                .iter()
                .any(|input| would_read(&input.to_string_lossy(), &output.files))
        })
    }
}
