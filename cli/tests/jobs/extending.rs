//! A reader, a window, a step and a writer from another crate.

use std::sync::Mutex;

use panewise::prelude::*;
use panewise::window::WindowFn;
use panewise_jobs::{Context, Input, JobFile, Reader, Row, Rows, Transform, Writer};
use serde::{Deserialize, Serialize};

use crate::Folder;

static WRITTEN: Mutex<Vec<String>> = Mutex::new(Vec::new());

#[derive(Debug, Serialize, Deserialize)]
struct Own {
    limit: i64,
}

#[typetag::deserialize(name = "numbers")]
impl Reader for Own {
    fn read(&self, input: Input<'_>) -> panewise::Result<Rows> {
        input.read(FromIter::new(
            (0..self.limit).map(|n| Row::from_iter([("n", n.into())])),
        ))
    }
}

#[typetag::serde(name = "before")]
impl WindowFn for Own {
    fn assign(&self, time: Timestamp, windows: &mut Vec<Interval>) {
        windows.extend(
            Some(Interval::new(
                Timestamp::EPOCH,
                Timestamp::from_secs(self.limit),
            ))
            .filter(|window| time < window.end),
        );
    }
}

#[typetag::deserialize(name = "repeat")]
impl Transform for Own {
    fn apply(&self, rows: Rows, _: &Context<'_>) -> panewise::Result<Rows> {
        let times = self.limit as usize;
        Ok(rows
            .into_collection()
            .flat_map(move |row| vec![row; times])
            .into())
    }
}

#[typetag::deserialize(name = "memory")]
impl Writer for Own {
    fn write(&self, rows: Rows, _: &Context<'_>) -> panewise::Result<()> {
        rows.into_collection()
            .for_each(|row| WRITTEN.lock().unwrap().push(format!("{row:?}")));
        Ok(())
    }
}

#[test]
fn a_job_file_finds_them_by_name() {
    let folder = Folder::new().job(&[
        "- read: {type: numbers, limit: 10, event_time: timestamp(n)}",
        "- repeat: {limit: 2}",
        "- window: {before: {limit: 4}}",
        "- combine: {fields: {total: {sum: n}}}",
        "- select: [window_end, total]",
        "- write: {limit: 0, type: memory}",
    ]);
    JobFile::read(folder.0.path().join("job.yaml"), &[])
        .unwrap()
        .pipeline()
        .unwrap()
        .run(&RunOptions::default())
        .unwrap();
    assert_eq!(
        *WRITTEN.lock().unwrap(),
        ["{window_end: 1970-01-01T00:00:04Z, total: 12}"]
    );
}
