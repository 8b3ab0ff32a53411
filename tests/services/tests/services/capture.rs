//! Change capture, and the changes to a table that the log has no rows for.

use panewise::io::postgres::PostgresChanges;
use panewise::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::*;

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Amount {
    amount: Option<i32>,
}

fn amounts(table: &str, options: &RunOptions) -> Watched<Change<Amount>> {
    Watched::new(options, |pipeline| {
        pipeline.read(PostgresChanges::new(DATABASE, table))
    })
}

fn with_one_row(columns: &str) -> String {
    let name = table(columns);
    psql(&format!("INSERT INTO {name} DEFAULT VALUES"));
    name
}

#[test]
fn a_table_with_children_is_refused_even_if_they_come_later() {
    let (_servers, parent) = (shared(), with_one_row("amount int"));
    let job = amounts(&parent, &RunOptions::default());
    job.at_least(1);
    psql(&format!(
        "CREATE TABLE {parent}_child () INHERITS ({parent})"
    ));
    assert_fails("inherits from", || job.0.wait());
    assert_fails("inherits from", || {
        read(PostgresChanges::<Amount>::new(DATABASE, &parent))
    });
}

#[test]
fn a_change_to_a_column_that_the_job_reads_fails_it_before_any_further_row() {
    let _servers = shared();
    for (change, cause) in [
        ("DROP amount, ADD amount int", "has been dropped"),
        (
            "ALTER amount TYPE int USING amount * 100",
            "the table rewritten",
        ),
        ("ALTER amount TYPE bigint", "another type"),
        ("RENAME amount TO old", "has been dropped or renamed"),
    ] {
        for is_stopped in [false, true] {
            let (name, folder) = (
                with_one_row("amount int DEFAULT 1"),
                TempDir::new().unwrap(),
            );
            let mut job = amounts(&name, &durable(&folder));
            job.at_least(1);
            let alter = || psql(&format!("ALTER TABLE {name} {change}; DELETE FROM {name}"));
            if is_stopped {
                job.stop();
                alter();
                job = amounts(&name, &durable(&folder));
            } else {
                alter();
            }
            until(|| job.0.status().has_ended());
            assert_eq!(job.0.report().read, 1, "{change}");
            assert_fails(cause, || job.0.wait());
            drop_slot(&name);
        }
    }
}

#[test]
fn changes_that_leave_its_values_alone_do_not_fail_the_job() {
    let (_servers, name) = (shared(), with_one_row("note text, other int"));
    psql(&format!("ALTER TABLE {name} ADD amount int DEFAULT 1"));
    let job = amounts(&name, &RunOptions::default());
    job.at_least(1);
    let changes = [
        "VACUUM FULL NAME",
        "ALTER TABLE NAME ALTER amount SET NOT NULL",
        "ALTER TABLE NAME ALTER other TYPE bigint USING 7",
        "ALTER TABLE NAME DROP note, ADD added int DEFAULT random()",
    ];
    for (count, change) in (2..).zip(changes) {
        psql(&change.replace("NAME", &name));
        psql(&format!("INSERT INTO {name} DEFAULT VALUES"));
        job.at_least(count);
    }
    assert_eq!(
        job.stop(),
        vec![Change::Insert(Amount { amount: Some(1) }); 5]
    );
}

#[test]
fn a_column_that_the_log_lacks_is_not_read_as_null() {
    let _servers = shared();
    let generated = with_one_row("n int DEFAULT 1, amount int GENERATED ALWAYS AS (n * 2) STORED");
    assert_fails("is generated", || {
        read(PostgresChanges::<Amount>::new(DATABASE, &generated))
    });

    let name = with_one_row("n int");
    let job = amounts(&name, &RunOptions::default());
    job.at_least(1);
    psql(&format!("ALTER TABLE {name} ADD amount int DEFAULT 5"));
    assert_fails("has been added since the snapshot", || job.0.wait());
}

#[test]
fn an_array_of_enums_is_retracted_as_it_was_inserted_until_a_label_is_renamed() {
    let (_servers, mood) = (shared(), fresh("mood"));
    psql(&format!("CREATE TYPE {mood} AS ENUM ('calm', 'so so')"));
    let name = with_one_row(&format!("moods {mood}[] DEFAULT '{{calm,so so}}'"));
    let job = Watched::new(&RunOptions::default(), |pipeline| {
        pipeline.read(PostgresChanges::<Value>::new(DATABASE, &name))
    });
    job.at_least(1);
    psql(&format!("ALTER TYPE {mood} ADD VALUE 'glad'"));
    psql(&format!("DELETE FROM {name}"));
    let row = json!({"moods": ["calm", "so so"]});
    assert_eq!(
        job.at_least(2),
        [Change::Insert(row.clone()), Change::Retract(row)]
    );
    psql(&format!("ALTER TYPE {mood} RENAME VALUE 'calm' TO 'quiet'"));
    assert_fails("of its enum renamed", || job.0.wait());
}

#[test]
fn a_job_file_needs_only_the_columns_that_it_uses() {
    let (_servers, totals) = (shared(), table("shop text PRIMARY KEY, total bigint"));
    let (sales, folder) = (
        with_one_row("shop text DEFAULT 'a', amount int DEFAULT 1, note text"),
        TempDir::new().unwrap(),
    );
    let read = format!("read: {{type: postgres_changes, url: '{DATABASE}', table: {sales}}}");
    let write =
        format!("write: {{type: postgres, url: '{DATABASE}', table: {totals}, upserts: true}}");
    let steps = [
        &read,
        "window: {trigger: {repeat: {count: 1}}}",
        "combine: {by: shop, fields: {total: {sum: amount}}}",
        &write,
    ];
    let job = spawn_job_file(&folder, &steps).unwrap();
    let read_whole = read.replace('}', &format!(", slot: whole_{sales}}}"));
    let whole_folder = TempDir::new().unwrap();
    let whole = spawn_job_file(
        &whole_folder,
        &[
            &read_whole,
            "with_panes",
            "write: {type: jsonl, path: out, parts: true}",
        ],
    )
    .unwrap();
    until(|| psql(&format!("SELECT total FROM {totals}")) == "1" && whole.report().written == 1);

    psql(&format!(
        "ALTER TABLE {sales} DROP note; INSERT INTO {sales} DEFAULT VALUES"
    ));
    until(|| psql(&format!("SELECT total FROM {totals}")) == "2");
    assert_fails("the column `note`", || whole.wait());
    drop(job);
    drop_slot(&sales);
    psql(&format!(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = 'whole_{sales}' AND NOT active"
    ));
}

#[test]
fn a_snapshot_outlasts_the_servers_timeouts() {
    let (_servers, name, role) = (shared(), table("amount int"), fresh("role"));
    psql(&format!(
        "CREATE ROLE {role} LOGIN SUPERUSER PASSWORD 'only-for-tests'; ALTER ROLE {role} SET idle_in_transaction_session_timeout = '200ms'; \
         ALTER ROLE {role} SET idle_session_timeout = '500ms'; INSERT INTO {name} SELECT generate_series(1, 40000)"
    ));
    let url = DATABASE.replacen("panewise", &role, 1);
    let job = Watched::new(&RunOptions::default().with_parallelism(1), |pipeline| {
        pipeline
            .read(PostgresChanges::<Amount>::new(url, &name))
            .map(|change| {
                if change == Change::Insert(Amount { amount: Some(1) }) {
                    std::thread::sleep(millis(1500));
                }
                change
            })
    });
    job.at_least(40_000);
    psql(&format!("INSERT INTO {name} VALUES (0)"));
    assert_eq!(job.at_least(40_001).len(), 40_001);
}
