//! Runs the two retraction cases of `bench/features` on Differential Dataflow. The program feeds a
//! computation in rounds, and waits for each round's output.
//!
//! Its time is event time, in units of one round, and its input frontier is the watermark. So the upsert operator puts
//! events in order, and of a key's events within one unit keeps the greatest, which is the latest.

#[allow(dead_code)]
#[rustfmt::skip]
#[path = "../../../../features/src/digest.rs"]
mod digest;
#[allow(dead_code)]
#[rustfmt::skip]
#[path = "../../../../features/src/events.rs"]
mod events;

use std::cell::RefCell;
use std::error::Error;
use std::rc::Rc;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use differential_dataflow::VecCollection;
use differential_dataflow::operators::CountTotal;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent, upsert};
use differential_dataflow::trace::implementations::{ValBuilder, ValSpine};
use timely::dataflow::operators::Input;
use timely::dataflow::{InputHandle, ProbeHandle, Stream};

use digest::{Digest, row, text};
use events::{Event, KEYS, SPACING};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Upserts<'scope> = Stream<'scope, u64, Vec<(String, Option<Event>, u64)>>;
type Hashes<'scope> = VecCollection<'scope, u64, u64>;
type Table = ValSpine<String, Event, u64, isize>;

/// A computation over `inputs` streams, among which the events take turns.
#[derive(Clone, Copy)]
struct Dataflow {
    inputs: u64,
    build: for<'scope> fn(&[Upserts<'scope>]) -> Hashes<'scope>,
}

/// Each key's latest event.
fn latest<'scope>(upserts: &Upserts<'scope>) -> Arranged<'scope, TraceAgent<Table>> {
    upsert::arrange_from_upsert::<ValBuilder<_, _, _, _>, Table, String, Event>(upserts.clone(), "latest")
}

fn run(dataflow: Dataflow, count: u64, round: u64, workers: usize) -> Result<Digest, Box<dyn Error>> {
    let unit = move |time: i64| (time / SPACING) as u64 / round;
    let guards = timely::execute(timely::Config::process(workers), move |worker| {
        let (digest, probe) = (Rc::new(RefCell::new(Digest::default())), ProbeHandle::new());
        let mut inputs = Vec::from_iter((0..dataflow.inputs).map(|_| InputHandle::new()));
        worker.dataflow(|scope| {
            let streams = Vec::from_iter(inputs.iter_mut().map(|input| scope.input_from(input)));
            let digest = Rc::clone(&digest);
            (dataflow.build)(&streams)
                .inspect(move |&(hash, _, copies)| digest.borrow_mut().add(hash.wrapping_mul(copies as u64)))
                .probe_with(&probe);
        });

        let (own, workers) = (worker.index() as u64, workers as u64);
        for first in (0..count).step_by(round as usize) {
            let length = round.min(count - first);
            for index in first + length * own / workers..first + length * (own + 1) / workers {
                let event = KEYS.event(index);
                let time = unit(event.time);
                inputs[(index % dataflow.inputs) as usize].send((event.key.clone(), Some(event), time));
            }
            let frontier = unit(events::watermark(first + length));
            inputs.iter_mut().for_each(|input| input.advance_to(frontier));
            // It parks and does not spin, so that its CPU time is work.
            worker.step_or_park_while(None, || probe.less_than(&frontier));
        }
        drop(inputs);
        worker.step_or_park_while(None, || !probe.done());
        digest.take()
    })?;
    let mut total = Digest::default();
    for digest in guards.join() {
        let digest = digest?;
        total.rows += digest.rows;
        total.checksum = total.checksum.wrapping_add(digest.checksum);
    }
    Ok(total)
}

/// Joins each key's latest even event with its latest odd event.
const TABLES_JOIN: Dataflow = Dataflow {
    inputs: 2,
    build: |inputs| {
        latest(&inputs[0])
            .join_core(latest(&inputs[1]), |_, left, right| Some(row([text(&left.key), left.id, right.id])))
    },
};

/// Sums the amounts of each key's latest event by item, and counts the sums in buckets of 1,024.
const CHAIN: Dataflow = Dataflow {
    inputs: 1,
    build: |inputs| {
        latest(&inputs[0])
            .as_collection(|_, event| (event.item, event.amount))
            .explode(|(item, amount)| Some((item, amount as isize)))
            .count_total()
            .map(|(_, sum)| sum as u64 / 1024)
            .count_total()
            .map(|(bucket, items)| row([bucket, items as u64]))
    },
};

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    TablesJoin,
    Chain,
}

/// Runs one case, and prints its time and checksum as JSON
#[derive(Parser)]
struct Args {
    case: Case,
    /// How many events to generate, over all inputs
    #[arg(long)]
    events: u64,
    /// The events, over all workers, from one advance of the input to the next
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    advance_every: u64,
    #[arg(long)]
    parallelism: usize,
}

fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    let dataflow = match args.case {
        Case::TablesJoin => TABLES_JOIN,
        Case::Chain => CHAIN,
    };
    let began = Instant::now();
    let digest = run(dataflow, args.events, args.advance_every, args.parallelism)?;
    digest.print(began.elapsed());
    Ok(())
}
