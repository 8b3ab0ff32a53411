//! Recognizes the text formats of dates and times that PostgreSQL reads as their author means them.
//!
//! The server accepts many more formats, and guesses at their meaning. For example, it reads
//! `UTC+2` as a POSIX zone, which is two hours *behind* UTC, and `IST` as Israel's time.

/// The words that may accompany a date or a time. A zone's abbreviation is listed only if it has
/// one common meaning, which is not so for `CST`, `IST` or `BST`.
const KNOWN_WORDS: &[&str] = &[
    "Z", "UTC", "GMT", "UT", "AM", "PM", "AD", "BC", "EST", "EDT", "CDT", "MST", "MDT", "PST",
    "PDT", "AKST", "AKDT", "HST", "WET", "CET", "CEST", "EET", "EEST", "MSK", "HKT", "JST", "KST",
    "AWST", "ACST", "ACDT", "AEST", "AEDT", "NZST", "NZDT",
];

const MONTHS: &[&str] = &[
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

const WEEKDAYS: &[&str] = &[
    "Monday",
    "Tuesday",
    "Wednesday",
    "Thursday",
    "Friday",
    "Saturday",
    "Sunday",
];

/// A number or a name within a date.
enum DatePart {
    /// A year with all of its digits.
    Year,
    /// A number of one or two digits, which is a day or a month.
    Short(u8),
    MonthName,
    /// A whole date in ISO 8601's basic format, such as `20260101`.
    BasicDate,
    Unknown,
}

impl DatePart {
    fn of(text: &str) -> Self {
        if is_name_in(MONTHS, text) {
            return Self::MonthName;
        }
        if !is_digits(text) {
            return Self::Unknown;
        }
        match text.len() {
            1 | 2 => text.parse().map_or(Self::Unknown, Self::Short),
            4..=6 => Self::Year,
            8 => Self::BasicDate,
            _ => Self::Unknown,
        }
    }
}

/// Returns whether a date, a time or a timestamp is written in a format that has only one meaning.
/// The server may still reject the value, as it does the 30th of February. `needs_date` is false
/// for a column that holds times of day.
pub(super) fn is_unambiguous(text: &str, needs_date: bool) -> bool {
    use DatePart::{BasicDate, MonthName, Short, Year};

    // Text without digits is a special value such as `infinity`, or the server rejects it.
    if !text.contains(|letter: char| letter.is_ascii_digit()) {
        return true;
    }
    // A year beyond 9999 has a sign.
    let text = text.trim().trim_start_matches('+');
    if !needs_date && is_time(text.trim_end_matches('Z')) {
        return true;
    }
    let (before_time, after_time) = match split_at_time(text) {
        Some((time, _)) if !is_time(time) => return false,
        Some((time, after_time)) => {
            let date = &text[..text.len() - time.len() - after_time.len()];
            (date.strip_suffix(['T', 't']).unwrap_or(date), after_time)
        }
        None => (text.strip_suffix('Z').unwrap_or(text), ""),
    };
    // The year may follow the time, as in `Sat Jan 2 23:30:00 2027`.
    let date_parts: Vec<_> = [before_time, after_time]
        .into_iter()
        .flat_map(|words| words.split([' ', '\t', ',']))
        .filter(|word| !is_beside_date(word))
        .flat_map(|word| word.trim_end_matches('.').split(['-', '/', '.']))
        .map(DatePart::of)
        .collect();
    match date_parts[..] {
        [] => !needs_date,
        [BasicDate]
        | [Year, Short(_) | MonthName, Short(_)]
        | [MonthName, Short(_), Year]
        | [Short(_), MonthName, Year] => true,
        [Short(first), Short(second), Year] => first == second || first > 12 || second > 12,
        _ => false,
    }
}

/// Returns whether a word is known and is no part of the date: a zone, an offset, a weekday, or a
/// word such as `PM`.
fn is_beside_date(word: &str) -> bool {
    if word.starts_with(|letter: char| letter.is_ascii_digit()) {
        return false;
    }
    if let Some((name, offset)) = word.split_once(['+', '-'])
        && offset.split(':').all(is_digits)
    {
        // After a name, the server reverses an offset's sign, so only zero is safe there.
        let is_utc = matches!(name, "UTC" | "GMT") && offset.trim_matches(['0', ':']).is_empty();
        return name.is_empty() || is_utc;
    }
    let is_region = word.contains('/') && !word.contains(|letter: char| letter.is_ascii_digit());
    word.is_empty()
        || is_region
        || KNOWN_WORDS
            .iter()
            .any(|known| known.eq_ignore_ascii_case(word))
        || is_name_in(WEEKDAYS, word)
}

/// Returns whether a text is a time of day that starts with the hour. The server would read
/// `10:30.5` as minutes and seconds.
fn is_time(text: &str) -> bool {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let has_no_fraction = whole.len() == text.len();
    let has_valid_length = match whole.matches(':').count() {
        0 => whole.len() == 6 || (whole.len() == 4 && has_no_fraction),
        1 => has_no_fraction,
        2 => true,
        _ => false,
    };
    has_valid_length && whole.split(':').all(is_digits) && (has_no_fraction || is_digits(fraction))
}

/// Returns whether a word is one of the names, or at least the first three letters of one.
fn is_name_in(names: &[&str], word: &str) -> bool {
    word.len() >= 3
        && names
            .iter()
            .filter_map(|name| name.get(..word.len()))
            .any(|start| start.eq_ignore_ascii_case(word))
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|letter| letter.is_ascii_digit())
}

/// Returns the digits of the time of day in a text, if it has one, and the text that follows them.
pub(super) fn split_at_time(text: &str) -> Option<(&str, &str)> {
    let time = match text.find(':') {
        Some(colon) => {
            let separator = text[..colon].rfind(['T', 't', ' ']);
            &text[separator.map_or(0, |index| index + 1)..]
        }
        // ISO 8601's basic format, such as 20260101T2330, has no colon.
        None => {
            let (date, time) = text.split_once('T')?;
            date.ends_with(|letter: char| letter.is_ascii_digit())
                .then_some(time)?
        }
    };
    let end = time.find(|letter| !matches!(letter, '0'..='9' | ':' | '.'));
    Some(time.split_at(end.unwrap_or(time.len())))
}

/// Returns whether a date or a time has an offset, or the name of a zone or of UTC.
pub(super) fn names_zone(text: &str) -> bool {
    let Some((_, suffix)) = split_at_time(text) else {
        return text.ends_with('Z');
    };
    suffix.split_whitespace().any(|word| {
        let is_other_word = ["AM", "PM", "AD", "BC"]
            .iter()
            .any(|other| other.eq_ignore_ascii_case(word));
        !is_digits(word) && !is_other_word
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usual_spellings_are_unambiguous() {
        for text in [
            "2027-01-02",
            "2027/1/2",
            "20270102",
            "2027-01-02Z",
            "2027-01-02T23:30:00.123456Z",
            "2027-01-02t23:30:00z",
            "2027-01-02 23:30:00-05",
            "2027-01-02 23:30:00 +0100",
            "20270102T233000+1000",
            "+10000-01-01T00:00:00Z",
            "0044-03-15 12:00:00+00:53:28 BC",
            "2027-01-02 11:30 PM EST",
            "2027-01-02 23:30 America/Port-au-Prince",
            "2027-01-02 23:30 UTC+00:00",
            "Sat, 02 Jan 2027 23:30:00 GMT",
            "Sat Jan  2 23:30:00 +0100 2027",
            "January 2, 2027",
            "02-OCT-2027",
            "Oct-02-2027",
            "12/25/2027",
            "-infinity",
        ] {
            assert!(is_unambiguous(text, true), "{text}");
        }
        for text in ["23:30", "233000", "11:30PM", "23:30:00.5-05", "allballs"] {
            assert!(is_unambiguous(text, false), "{text}");
        }
    }

    #[test]
    fn other_spellings_are_ambiguous() {
        for text in [
            "Sat Jan 02 2027 23:30:00 GMT+0100",
            "2027-01-02 23:30 UTC+02:00",
            "2027-01-02 23:30 Etc/GMT+2",
            "2027-01-02 UTC-2",
            "2027-01-02 23:30 EST5",
            "2027-01-02 23:30 IST",
            "2027-01-02 10:30.5",
            "23:30 UTC+2",
            "03 04 2013",
            "01-01-03",
            "02-Jan-27",
            "1700000101",
        ] {
            assert!(!is_unambiguous(text, true), "{text}");
            assert!(!is_unambiguous(text, false), "{text}");
        }
    }
}
