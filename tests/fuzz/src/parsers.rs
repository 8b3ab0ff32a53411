//! Fuzz targets for the parsers of CSV, JSON and times, which are compared with other
//! implementations.

use chrono::DateTime;
use panewise_sdk::time::{DateOrder, Spelling, Timestamp};

/// The zones include ones whose clocks have skipped a midnight, half an hour and a whole day.
const ZONES: [&str; 5] = [
    "UTC",
    "Europe/Berlin",
    "America/Santiago",
    "Australia/Lord_Howe",
    "Pacific/Apia",
];

/// The first byte selects the format's options, and the second gives the size of each read.
pub(crate) fn decode_csv(input: &[u8]) -> bool {
    let [options, read_size, bytes @ ..] = input else {
        return false;
    };
    // The header is searched for again after each read, so a long input needs longer reads.
    let read_size = usize::from(*read_size) + 1 + bytes.len() / 16;
    panewise_io::check_csv(bytes, *options, read_size)
}

pub(crate) fn csv_examples() -> Vec<Vec<u8>> {
    let files = [
        "shop,price\nnorth,1.50\n\"south, \"\"old\"\"\r\ntown\",2\r\n\n,\n",
        "Sales\n\nShop;Price;\né;0,10;\nShop;Price;\n",
        "shop, price\nnorth, \"1,\n5\" \n",
        "1\t5\" disk\t2026-05-01\r2\t\"\t2026-05-02",
    ];
    let with_options = |options| files.map(|file| [&[options, 7][..], file.as_bytes()].concat());
    [0, 2, 4, 32].into_iter().flat_map(with_options).collect()
}

pub(crate) fn decode_json(input: &[u8]) -> bool {
    panewise_jobs::check_json(&String::from_utf8_lossy(input))
}

pub(crate) fn json_examples() -> Vec<Vec<u8>> {
    let examples = [
        r#"{"a": 1, "b": [true, false, null, {}], "\u0061": {"é": "\ud83d\ude00\n\""}}"#,
        "[-0, 1.50, 1E+3, 2e-400, 18446744073709551615, 0.12345678901234567890123456789012]",
        r#"{"large": 1e400}"#,
    ];
    examples.map(Vec::from).into()
}

/// The first byte selects the zone and the order of day and month.
pub(crate) fn decode_time(input: &[u8]) -> bool {
    let [options, bytes @ ..] = input else {
        return false;
    };
    let options = usize::from(*options);
    let zone = ZONES.get(options / 3 % (ZONES.len() + 1));
    let spelling = Spelling {
        dates: [None, Some(DateOrder::DayFirst), Some(DateOrder::MonthFirst)][options % 3],
        zone: zone.map(|name| name.parse().unwrap()),
    };
    let text = String::from_utf8_lossy(bytes);
    let parsed = spelling.parse(&text).map_err(|error| error.to_string());
    if let Ok(expected) = DateTime::parse_from_rfc3339(&text) {
        assert_eq!(parsed, Ok(Timestamp::from(expected)), "{text:?}");
    }
    let Ok(time) = parsed else {
        return false;
    };
    let printed = time.to_string();
    assert_eq!(spelling.parse(&printed), Ok(time), "{text:?}");
    assert_eq!(printed.parse(), Ok(time), "{text:?}");
    true
}

pub(crate) fn time_examples() -> Vec<Vec<u8>> {
    let times = [
        "2013-01-31T14:30:00.123456Z",
        "2016-12-31T23:59:60-05:00",
        "2026-03-29 02:30:00",
        "2011-12-30",
        "03/04/2013 2:30 PM",
        "Thu, 31 Jan 2013 14:30:00 GMT",
        "31/Jan/2013:20:00:00 +0530",
        "20130131T143000Z",
        "+12013-01-31T14:30:00Z",
        "1359642600000000us",
        "-inf",
    ];
    let with_options = |options| times.map(|time| [&[options][..], time.as_bytes()].concat());
    [4, 14, 15].into_iter().flat_map(with_options).collect()
}
