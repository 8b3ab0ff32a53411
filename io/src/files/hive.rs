//! Writes and reads the names of partition folders (`field=value`), by Hive's convention.

use std::fmt::Write;
use std::path::Path;

use percent_encoding::percent_decode_str;

use super::stored::names_from_first_wildcard;

/// Hive's name for a null value.
const NULL_NAME: &str = "__HIVE_DEFAULT_PARTITION__";

/// The field and the value of each partition folder that a file is in, outermost first.
pub type PartitionValues = Vec<(String, Option<String>)>;

/// Appends a text to a path, and percent-encodes every ASCII character except letters, digits, `-`,
/// `_` and `.`. With `escapes_first`, the first character, which must be ASCII, is encoded too.
fn escape(text: &str, escapes_first: bool, path: &mut String) {
    for (position, letter) in text.char_indices() {
        let is_punctuation =
            letter.is_ascii() && !letter.is_ascii_alphanumeric() && !"-_.".contains(letter);
        if is_punctuation || (escapes_first && position == 0) {
            _ = write!(path, "%{:02X}", u32::from(letter));
        } else {
            path.push(letter);
        }
    }
}

/// Appends the name of a partition folder to a path. A `value` of `None` is null.
pub(super) fn push_folder_name(field: &str, value: Option<&str>, path: &mut String) {
    // A leading dot would hide the folder.
    escape(field, field.starts_with('.'), path);
    path.push('=');
    match value {
        None => path.push_str(NULL_NAME),
        Some(value) => {
            // DuckDB reads the word `null` as null too, unless it is encoded.
            let looks_null = value == NULL_NAME || value.eq_ignore_ascii_case("null");
            escape(value, looks_null, path);
        }
    }
}

/// Decodes a percent-encoded text. A text that would not become UTF-8 stays as it is.
fn unescape(text: &str) -> String {
    let decoded = percent_decode_str(text).decode_utf8();
    decoded.unwrap_or(text.into()).into_owned()
}

/// Returns the fields and values of the `field=value` folders in a path that a glob pattern has
/// matched. Only the folders at or below the pattern's first wildcard count.
///
/// ```
/// use panewise::io::partition_of;
///
/// let file = "env=test/city=S%C3%A3o%20Paulo/day=__HIVE_DEFAULT_PARTITION__/a.csv";
/// let expected = [("city".into(), Some("São Paulo".into())), ("day".into(), None)];
/// assert_eq!(partition_of("env=test/**".as_ref(), file.as_ref()), expected);
/// ```
pub fn partition_of(pattern: &Path, file: &Path) -> PartitionValues {
    let mut folders = names_from_first_wildcard(pattern, file);
    folders.pop();
    partition_values(folders)
}

/// Returns the fields and values of those folder names that have the form `field=value`. If two
/// folders have the same field, the later one wins.
pub(crate) fn partition_values<'a>(folders: impl IntoIterator<Item = &'a str>) -> PartitionValues {
    let mut values = PartitionValues::new();
    for folder in folders {
        if let Some((field, value)) = folder.split_once('=')
            && !field.is_empty()
        {
            let field = unescape(field);
            values.retain(|(outer, _)| *outer != field);
            values.push((field, (value != NULL_NAME).then(|| unescape(value))));
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_read_back_from_its_folder() {
        let texts = [
            "..", "../a/b", "a=b", "50%25", "é \n", "NULL", NULL_NAME, "*", "",
        ];
        for value in texts.map(Some).into_iter().chain([None]) {
            let mut path = String::from("out/");
            push_folder_name(".a b", value, &mut path);
            let expected = value.map(str::to_owned);
            assert_eq!(
                partition_of("out/*/*".as_ref(), &Path::new(&path).join("x=1.csv")),
                [(".a b".to_owned(), expected)]
            );
        }
    }

    #[test]
    fn only_folders_from_the_first_wildcard_on_count() {
        let fields = |pattern: &str, file: &str| -> Vec<String> {
            let partition = partition_of(pattern.as_ref(), file.as_ref());
            partition.into_iter().map(|(field, _)| field).collect()
        };
        assert_eq!(fields("./a=1/b=*/c=3/*", "a=1/b=2/c=3/f"), ["b", "c"]);
        assert_eq!(fields("/x[[]1[]]/a=1/**", "/x[1]/a=1/b=2/f"), ["b"]);
        assert_eq!(fields("s3://bucket/a=1/**", "s3://bucket/a=1/b=2/f"), ["b"]);
        assert!(fields("a=1/f", "a=1/f").is_empty());
    }
}
