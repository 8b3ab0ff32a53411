//! Packs the program into a jar, together with an engine's host.
//!
//! The program's arguments go into the jar too, so that the engine's web pages do not show them.
//!
//! The *engine* is the cluster system that runs the job, such as Flink. The *host* is Panewise's
//! code inside the engine, which starts the user's program as child processes. The entry `manifest`
//! tells each child which of the program's jobs to run.

use std::ffi::OsString;
use std::io::{Cursor, Write};
use std::path::Path;

use panewise_runner::runner::JobContext;
use panewise_sdk::{Error, Result};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::frame::zero_terminated;

/// The size from which an entry is compressed. Compressing takes longer than sending, so it is done
/// only for a program that is near the 100 MiB that engines accept in a request.
const COMPRESSED_FROM_BYTES: usize = 80 << 20;

/// A jar that is being built. All that is added to it goes into the folder `panewise`.
pub struct Jar(ZipWriter<Cursor<Vec<u8>>>);

impl Jar {
    /// Starts from the host's own jar, and adds the entries `program`, `manifest` and `arguments`.
    /// `binary` is the program's executable for the cluster. `binary_flag` is the command-line flag
    /// with which the user chooses that file, and is only quoted in an error.
    pub fn new(host: &[u8], job: &JobContext, binary: &Path, binary_flag: &str) -> Result<Self> {
        let program = std::fs::read(binary).map_err(|error| {
            let cause = format!("{} cannot be sent to the cluster: {error}", binary.display());
            Error::refused("invalid_option", cause)
                .help(format_args!("build the program for the cluster's machines, and name that file with {binary_flag}"))
        })?;
        // The program may have set other arguments for its processes on the cluster (the workers).
        let arguments = match &job.plan.options().workers.arguments {
            Some(arguments) => arguments.clone(),
            None => process_arguments()?,
        };
        let mut jar =
            Self(ZipWriter::new_append(Cursor::new(host.to_vec())).map_err(Error::failed)?);
        jar.add("program", &program)?;
        jar.add("manifest", &job.worker_manifest)?;
        jar.add("arguments", &zero_terminated(arguments))?;
        Ok(jar)
    }

    /// Adds an entry.
    pub fn add(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let options = if bytes.len() < COMPRESSED_FROM_BYTES {
            SimpleFileOptions::default().compression_method(CompressionMethod::Stored)
        } else {
            SimpleFileOptions::default().compression_level(Some(1))
        };
        self.0
            .start_file(format!("panewise/{name}"), options)
            .map_err(Error::failed)?;
        Ok(self.0.write_all(bytes)?)
    }

    /// Returns the bytes of the jar.
    pub fn finish(self) -> Result<Vec<u8>> {
        Ok(self.0.finish().map_err(Error::failed)?.into_inner())
    }
}

fn process_arguments() -> Result<Vec<String>> {
    let arguments: Result<Vec<String>, _> = std::env::args_os()
        .skip(1)
        .map(OsString::into_string)
        .collect();
    arguments.map_err(|_| {
        Error::refused(
            "invalid_option",
            "an argument is not UTF-8, so it cannot reach the workers",
        )
        .help("rename the file or folder that the argument names")
    })
}

/// Writes a jar to a file that only its owner may read, since the arguments may hold passwords.
pub fn write(jar: &[u8], path: &Path) -> Result<()> {
    let write = || {
        let mut file =
            tempfile::NamedTempFile::new_in(std::path::absolute(path)?.parent().unwrap_or(path))?;
        file.write_all(jar)?;
        file.persist(path).map(drop).map_err(|error| error.error)
    };
    write().map_err(|error| {
        Error::failed(format_args!("cannot write {}: {error}", path.display()))
            .help("name a file in a folder that exists and may be written to")
    })
}
