//! `panewise new`, which creates a crate with one job and its test.
//!
//! The new crate depends on the same copy of Panewise (a Git commit, a registry version or a local
//! checkout) that this program was built from.

use std::path::{Path, PathBuf};
use std::{fs, io};

use panewise::{Error, Result};
use serde_json::Value;

use crate::print;

/// The names that would clash with a dependency of the new crate, or that Cargo reserves.
const RESERVED_NAMES: [&str; 9] = [
    "panewise",
    "serde",
    "clap",
    "insta",
    "test",
    "build",
    "deps",
    "examples",
    "incremental",
];

/// Creates a crate that has one job in Rust, the runner's command-line options and a snapshot test
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder to create. The crate is named after this folder
    #[arg(value_name = "NAME")]
    folder: PathBuf,
}

/// Returns text as a quoted TOML string, for which JSON's escapes are valid.
fn toml_string(text: &str) -> String {
    Value::from(text).to_string()
}

/// Converts a Cargo source ID, such as `git+URL?branch=main#COMMIT`, into the value of a dependency
/// in Cargo.toml. Returns `None` for a source that is neither Git nor a registry.
fn dependency_on(source_id: &str) -> Option<String> {
    match source_id.split_once('+')? {
        ("git", location) => {
            let (url_with_query, commit) = location.rsplit_once('#')?;
            let url = url_with_query.split('?').next()?;
            Some(format!(
                "{{ git = {}, rev = {} }}",
                toml_string(url),
                toml_string(commit)
            ))
        }
        ("registry" | "sparse", _) => Some(format!("\"={}\"", env!("CARGO_PKG_VERSION"))),
        _ => None,
    }
}

/// Returns a dependency on the Git commit or registry version that `cargo install` built this
/// program from.
///
/// Cargo records each install in `.crates2.json`, next to the `bin` folder, under a key of the form
/// `NAME VERSION (SOURCE_ID)`.
fn dependency_from_install_record() -> Option<String> {
    let executable = std::env::current_exe().ok()?;
    let record_path = executable.parent()?.with_file_name(".crates2.json");
    let record: Value = serde_json::from_slice(&fs::read(record_path).ok()?).ok()?;
    let install = record["installs"]
        .as_object()?
        .keys()
        .find(|key| key.starts_with(concat!(env!("CARGO_PKG_NAME"), " ")))?;
    let (_, source_id) = install.split_once('(')?;
    dependency_on(source_id.strip_suffix(')')?)
}

/// Returns a path dependency on the checkout that this program was built in, if that still exists.
fn dependency_from_checkout() -> Option<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent()?;
    if !root.join("sdk/core/Cargo.toml").exists() {
        return None;
    }
    Some(format!("{{ path = {} }}", toml_string(root.to_str()?)))
}

fn is_valid_crate_name(name: &str) -> bool {
    let is_allowed =
        |character: char| character.is_ascii_alphanumeric() || "-_".contains(character);
    name.starts_with(|character: char| character.is_ascii_alphabetic())
        && name.chars().all(is_allowed)
        && !RESERVED_NAMES.contains(&name)
}

/// Creates `folder`, which must not exist yet, and writes the crate's files into it.
fn write_crate(folder: &Path, manifest: &str) -> io::Result<()> {
    fs::create_dir(folder)?;
    fs::create_dir(folder.join("src"))?;
    fs::write(folder.join("Cargo.toml"), manifest)?;
    fs::write(folder.join("src/main.rs"), include_str!("main.rs.in"))?;
    fs::write(folder.join("scores.csv"), include_str!("scores.csv"))?;
    fs::write(folder.join(".gitignore"), "/target\n")
}

/// Runs the subcommand.
pub(crate) fn run(Args { folder }: &Args) -> Result<()> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    if !is_valid_crate_name(&name) {
        return Err(
            Error::failed(format_args!("`{name}` cannot be the crate's name"))
                .help("give a name such as my-job, made of letters, digits, `-` and `_`"),
        );
    }
    let Some(dependency) = dependency_from_install_record().or_else(dependency_from_checkout)
    else {
        return Err(
            Error::failed("cannot find the source that this program was built from")
                .help("install the program with `cargo install --git URL panewise-cli`"),
        );
    };
    let manifest = include_str!("Cargo.toml.in")
        .replace("NAME", &name)
        .replacen("SOURCE\n", &format!("{dependency}\n"), 1);
    write_crate(folder, &manifest).map_err(|error| {
        Error::failed(format_args!("cannot make {}: {error}", folder.display()))
            .help("name a new folder, within a folder that exists")
    })?;
    print(format_args!(
        "made {0}; now try:\n  cd {0}\n  cargo test\n  cargo run\n  cargo run -- --help",
        folder.display()
    ))
}

#[test]
fn the_dependency_is_the_installed_commit() {
    assert_eq!(
        dependency_on("git+file:///a?branch=main#0fc1").unwrap(),
        r#"{ git = "file:///a", rev = "0fc1" }"#
    );
    assert_eq!(dependency_on("path+file:///a"), None);
}
