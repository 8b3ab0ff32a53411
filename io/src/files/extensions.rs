//! Refuses an output file whose extension would mislead its readers about its format.

use std::path::Path;

use panewise_sdk::{Error, Result};

use super::compression::Compression;

const SPREADSHEETS: &[&str] = &["xlsx", "xls", "xlsm", "xlsb", "ods", "numbers"];
const ARCHIVES: &[&str] = &[
    "zip", "bz2", "xz", "lzma", "lz4", "br", "snappy", "7z", "rar", "tar", "tgz",
];
const OTHER_FORMATS: &[&str] = &[
    "avro", "orc", "arrow", "feather", "sqlite", "duckdb", "pdf", "docx",
];

/// Returns the sink that writes the files with this extension, as two names: its Rust type, and the
/// value of its `type` key in a job file (a pipeline written in YAML).
fn sink_for(extension: &str) -> Option<(&'static str, &'static str)> {
    match extension {
        "csv" | "tsv" => Some(("Csv", "csv")),
        "json" | "jsonl" | "ndjson" => Some(("Jsonl", "jsonl")),
        "parquet" | "parq" | "pq" => Some(("ParquetSink", "parquet")),
        _ => None,
    }
}

/// Fails if a path's extension, before any `.gz` or `.zst`, names a format that the sink does not
/// write. `written` is the usual extension of the sink's format, such as `csv`.
pub(super) fn check_extension(path: &Path, written: &str) -> Result<()> {
    let name = match Compression::of(path) {
        Compression::None => path,
        _ => Path::new(path.file_stem().unwrap_or_default()),
    };
    let extension = name.extension().unwrap_or_default().to_ascii_lowercase();
    let extension = extension.to_str().unwrap_or_default();
    // `rename` is the advice to give the file another name.
    let rename = format!("end the name with .{written}");
    let is_binary = written == "parquet";
    let help = match sink_for(extension) {
        Some((_, format)) if format == written => return Ok(()),
        // A program may format its own lines of CSV or JSON.
        Some(("Csv" | "Jsonl", _)) if written == "txt" => return Ok(()),
        Some((sink, format)) => {
            format!("{rename}, or write with `{sink}`, which is `type: {format}` in a job file")
        }
        None if SPREADSHEETS.contains(&extension) => {
            "write CSV to a name that ends with .csv, which spreadsheets open".into()
        }
        None if ARCHIVES.contains(&extension) && !is_binary => {
            format!("{rename}, or for a compressed file with .{written}.gz or .{written}.zst")
        }
        None if ARCHIVES.contains(&extension) || OTHER_FORMATS.contains(&extension) => rename,
        None if is_binary && extension == "txt" => rename,
        None => return Ok(()),
    };
    let cause = format!(
        "{} would not be a .{extension} file, because this step writes .{written} files",
        path.display()
    );
    Err(Error::refused("invalid", cause).help(help))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_extensions_of_other_formats_are_refused() {
        for (name, written, remedy) in [
            ("out.XLSX", "csv", "spreadsheets open"),
            ("out.parquet", "csv", "`type: parquet`"),
            ("out.json.gz", "csv", "`type: jsonl`"),
            ("out.csv", "parquet", "`type: csv`"),
            ("out.csv.bz2", "csv", ".csv.gz"),
            ("out.tar.gz", "txt", ".txt.zst"),
            ("out.avro", "jsonl", "with .jsonl"),
        ] {
            let error = check_extension(name.as_ref(), written).unwrap_err();
            assert!(error.remedy().unwrap().contains(remedy), "{error}");
        }
        for (name, written) in [
            ("out", "csv"),
            ("out.gz", "csv"),
            ("out.txt", "csv"),
            ("out.tsv.zst", "csv"),
            ("out.json", "jsonl"),
            ("out.csv", "txt"),
            ("out.snappy.parquet", "parquet"),
        ] {
            check_extension(name.as_ref(), written).unwrap();
        }
    }
}
