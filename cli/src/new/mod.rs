//! `panewise new`: a crate with one job and its test.

use std::fs;
use std::path::{Path, PathBuf};

use panewise::{Error, Result};
use serde_json::Value;

use crate::print;

/// Writes a crate with one job in Rust, the runner's flags and a snapshot test
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder to make, whose name the crate gets
    #[arg(value_name = "NAME")]
    folder: PathBuf,
}

/// The dependency on the source that Cargo names in its record of an install, such as `git+URL?branch=main#COMMIT`.
fn dependency(source: &str) -> Option<String> {
    match source.split_once('+')? {
        ("git", rest) => {
            let (url, commit) = rest.rsplit_once('#')?;
            Some(format!(
                "{{ git = {}, rev = {} }}",
                Value::from(url.split('?').next()?),
                Value::from(commit)
            ))
        }
        ("registry" | "sparse", _) => Some(format!("\"={}\"", env!("CARGO_PKG_VERSION"))),
        _ => None,
    }
}

fn installed_from() -> Option<String> {
    let record = fs::read(
        std::env::current_exe()
            .ok()?
            .parent()?
            .with_file_name(".crates2.json"),
    )
    .ok()?;
    let record: Value = serde_json::from_slice(&record).ok()?;
    let own = record["installs"]
        .as_object()?
        .keys()
        .find(|key| key.starts_with(concat!(env!("CARGO_PKG_NAME"), " ")))?;
    dependency(own.split_once('(')?.1.strip_suffix(')')?)
}

fn built_from() -> Option<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .filter(|root| root.join("sdk/Cargo.toml").exists())?;
    Some(format!("{{ path = {} }}", Value::from(root.to_str()?)))
}

pub(crate) fn run(Args { folder }: &Args) -> Result<()> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let is_plain = name.starts_with(|letter: char| letter.is_ascii_alphabetic())
        && name
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter));
    if !is_plain
        || [
            "panewise",
            "serde",
            "clap",
            "insta",
            "test",
            "build",
            "deps",
            "examples",
            "incremental",
        ]
        .contains(&&*name)
    {
        return Err(
            Error::failed(format_args!("`{name}` cannot be the crate's name"))
                .help("give one such as my-job, of letters, digits, `-` and `_`"),
        );
    }
    let panewise = installed_from().or_else(built_from).ok_or_else(|| {
        Error::failed("the source that this program was built from is not known here")
            .help("install it with `cargo install --git URL panewise-cli`")
    })?;
    let manifest = include_str!("Cargo.toml.in")
        .replace("NAME", &name)
        .replacen("SOURCE\n", &format!("{panewise}\n"), 1);
    let files = [
        ("Cargo.toml", &*manifest),
        ("src/main.rs", include_str!("main.rs.in")),
        ("scores.csv", include_str!("scores.csv")),
        (".gitignore", "/target\n"),
    ];
    let write = || {
        fs::create_dir(folder)?;
        fs::create_dir(folder.join("src"))?;
        files
            .iter()
            .try_for_each(|(path, content)| fs::write(folder.join(path), content))
    };
    write().map_err(|error| {
        Error::failed(format_args!("cannot make {}: {error}", folder.display()))
            .help("name a new folder within one that exists")
    })?;
    print(format_args!(
        "made {0}; now try:\n  cd {0}\n  cargo test\n  cargo run\n  cargo run -- --help",
        folder.display()
    ))
}

#[test]
fn the_dependency_is_the_installed_commit() {
    assert_eq!(
        dependency("git+file:///a?branch=main#0fc1").unwrap(),
        r#"{ git = "file:///a", rev = "0fc1" }"#
    );
    assert_eq!(dependency("path+file:///a"), None);
}
