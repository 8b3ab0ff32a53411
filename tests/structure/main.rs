//! Checks the structure of the source: its imports, and its public API.

mod imports;
mod public_api;

use std::fs;
use std::path::{Path, PathBuf};

/// The folders of the crates that are published.
const CRATES: [&str; 13] = [
    ".",
    "sdk/core",
    "sdk/diagram",
    "sdk/jobs",
    "sdk/table",
    "sdk/testing",
    "runners/core",
    "runners/local",
    "runners/cluster",
    "runners/flink",
    "runners/console",
    "io",
    "cli",
];

fn source_folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name).join("src")
}

/// Returns the Rust files in and below a folder, in order.
fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files.sort();
    files
}

/// Returns the modules from the crate's root down to a file.
fn module_path(folder: &Path, file: &Path) -> Vec<String> {
    let relative = file.strip_prefix(folder).unwrap().with_extension("");
    let names = relative
        .iter()
        .map(|name| name.to_str().unwrap().to_owned());
    names
        .filter(|name| !["lib", "main", "mod"].contains(&name.as_str()))
        .collect()
}

fn is_test_only(attributes: &[syn::Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        attribute.path().is_ident("cfg")
            && attribute
                .parse_args::<syn::Ident>()
                .is_ok_and(|name| name == "test")
    })
}
