//! Jobs that run beside their host. Each test waits for an outcome, and none for a time.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use futures::executor::block_on_stream;
use futures::{StreamExt, stream};
use panewise::prelude::*;
use panewise::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};

use crate::support::{RUNNERS, setups};

#[test]
fn a_window_fires_while_the_input_is_still_open_and_a_drain_fires_the_rest() {
    for options in setups() {
        let (pipeline, (events, receiver)) = (Pipeline::new(), mpsc::channel());
        let source = LiveIter::new(receiver)
            .event_time(|&second| Timestamp::from_secs(second))
            .watermark_lag(secs(1));
        let sums = pipeline
            .read(source)
            .window_into(Window::fixed(secs(10)).too_late(TooLate::Fail))
            .sum_globally();
        let mut sums = block_on_stream(sums.into_stream());
        let job = pipeline.spawn(&options).unwrap();

        [1, 2, 11]
            .into_iter()
            .for_each(|second| events.send(second).unwrap());
        assert_eq!(sums.next(), Some(3));
        job.drain();
        assert_eq!(Vec::from_iter(sums), [11]);
        assert_eq!(job.wait().unwrap().ending, Ending::Drained);
    }
}

#[test]
fn the_wall_clock_fires_a_trigger_without_further_input_and_a_stop_fires_nothing() {
    for options in setups() {
        let pipeline = Pipeline::new();
        let source = FromStream::new(stream::iter([5]).chain(stream::pending()));
        let window = Window::global()
            .trigger(AfterDelay(millis(3)).repeat())
            .accumulating()
            .closing_pane(Emit::Always);
        let mut panes = block_on_stream(
            pipeline
                .read(source)
                .window_into(window)
                .sum_globally()
                .with_panes()
                .into_stream(),
        );
        let job = pipeline.spawn(&options).unwrap();

        assert_eq!(
            panes.next().map(|pane| (pane.value, pane.timing)),
            Some((5, Timing::Early))
        );
        job.stop();
        assert_eq!(panes.next(), None);
        assert_eq!(job.wait().unwrap().ending, Ending::Stopped);
    }
}

#[test]
fn a_drain_takes_what_a_channel_has_queued() {
    for runner in RUNNERS {
        let (pipeline, (sender, receiver)) = (Pipeline::new(), futures::channel::mpsc::unbounded());
        let numbers = pipeline
            .read(FromStream::new(receiver).event_time(|_| Timestamp::EPOCH))
            .collect();
        let job = pipeline
            .spawn(&RunOptions::default().with_runner(runner))
            .unwrap();
        (0..9_000).for_each(|number| sender.unbounded_send(number).unwrap());
        job.drain();
        job.wait().unwrap();
        assert_eq!(numbers.take().len(), 9_000);
    }
}

#[test]
fn microbatch_cuts_by_count_before_its_interval_is_up() {
    let pipeline = Pipeline::new();
    let output = pipeline
        .read(FromStream::new(stream::iter(0..5).chain(stream::pending())))
        .into_stream();
    let job = pipeline
        .spawn(
            &RunOptions::default()
                .with_runner("microbatch")
                .with_batch_size(4)
                .with_batch_interval(days(1)),
        )
        .unwrap();
    assert_eq!(
        Vec::from_iter(block_on_stream(output).take(4)),
        [0, 1, 2, 3]
    );
    assert_eq!(job.report().read, 4);
}

#[test]
fn a_slow_reader_holds_the_source_back() {
    for runner in RUNNERS {
        let (pipeline, pulled) = (Pipeline::new(), Arc::new(AtomicU64::new(0)));
        let counter = Arc::clone(&pulled);
        let endless = stream::repeat_with(move || counter.fetch_add(1, SeqCst));
        let output = pipeline
            .read(FromStream::new(endless))
            .reshuffle()
            .flat_map(|n| [n; 50])
            .into_stream();
        let options = RunOptions::default()
            .with_runner(runner)
            .with_parallelism(2)
            .with_batch_size(10)
            .with_buffer(2);
        let job = pipeline.spawn(&options).unwrap();
        assert_eq!(block_on_stream(output).take(50_000).count(), 50_000);
        job.wait().unwrap();
        assert!(
            pulled.load(SeqCst) < 1_200,
            "{runner} read {pulled:?} for 1,000"
        );
    }
}

#[test]
fn an_element_can_expand_without_end() {
    for options in setups() {
        let pipeline = Pipeline::new();
        let one_pane = pipeline
            .read(TestStream::new().element(0_u64, at("12:00")))
            .window_into(Window::fixed(secs(1)))
            .sum_globally();
        let output = one_pane.flat_map(|first| first..).reshuffle().into_stream();
        let job = pipeline.spawn(&options).unwrap();
        assert!(block_on_stream(output).any(|number| number == 100));
        assert_eq!(job.wait().unwrap().ending, Ending::OutputClosed);
    }
}

#[tokio::test]
async fn a_job_can_be_fed_by_and_awaited_in_an_async_program() {
    for options in setups() {
        let pipeline = Pipeline::new();
        // This timer is made on a worker, so it needs a runtime there.
        let ticks = stream::iter(0..3).then(|n| async move {
            tokio::time::sleep(Duration::ZERO).await;
            n
        });
        let output = pipeline.read(FromStream::new(ticks)).into_stream();
        let job = pipeline.spawn(&options).unwrap();
        assert_eq!(output.collect::<Vec<_>>().await, [0, 1, 2]);
        assert_eq!(job.await.unwrap().read, 3);
    }
}

/// Two endless splits, where each batch of the second covers a thousand times as much event time.
#[derive(Clone, Default)]
struct DenseAndSparse(Arc<[AtomicU64; 2]>, usize);

impl Source for DenseAndSparse {
    type Item = ();
    type Split = usize;

    fn info(&self) -> SourceInfo {
        SourceInfo::unbounded(Watermark::Exact)
    }

    fn splits(&self, _: SplitRequest) -> panewise::Result<Vec<usize>> {
        Ok(vec![0, 1])
    }

    fn open(&self, split: usize) -> panewise::Result<Box<dyn Reader<(), usize>>> {
        Ok(Box::new(Self(Arc::clone(&self.0), split)))
    }
}

impl Reader<(), usize> for DenseAndSparse {
    fn read(&mut self, chunk: &mut Chunk<'_, ()>) -> panewise::Result<Read> {
        let time =
            Timestamp::from_secs(self.0[self.1].fetch_add(1, SeqCst) as i64 * [1, 1000][self.1]);
        chunk.push_at((), time);
        chunk.watermark(time);
        Ok(Read::More)
    }

    fn rest(&self) -> usize {
        self.1
    }
}

#[test]
fn a_split_that_runs_ahead_in_event_time_is_paused() {
    for (runner, workers) in RUNNERS
        .into_iter()
        .flat_map(|runner| [(runner, 1), (runner, 2)])
    {
        let (pipeline, source) = (Pipeline::new(), DenseAndSparse::default());
        let counts = pipeline
            .read(source.clone())
            .window_into(Window::fixed(secs(1000)))
            .count_globally()
            .into_stream();
        let options = RunOptions::default()
            .with_runner(runner)
            .with_parallelism(workers)
            .with_batch_size(1);
        let job = pipeline.spawn(&options).unwrap();
        assert_eq!(Vec::from_iter(block_on_stream(counts).take(5)), [1001; 5]);
        job.wait().unwrap();
        assert!(
            source.0[1].load(SeqCst) < 200,
            "{options:?} read {:?}",
            source.0
        );
    }
}

/// A client that has nothing to give, and cannot be closed until the test lets it.
struct Unreachable(mpsc::Receiver<()>);

impl Drop for Unreachable {
    fn drop(&mut self) {
        _ = self.0.recv();
    }
}

#[test]
fn a_stop_keeps_its_deadline_although_closing_a_client_blocks() {
    let stop = |mut options: RunOptions| {
        let (pipeline, (_release, blocked), (polled, was_polled)) =
            (Pipeline::new(), mpsc::channel(), mpsc::channel());
        let client = Unreachable(blocked);
        let silent = stream::poll_fn(move |_| {
            _ = (&client, polled.send(()));
            std::task::Poll::<Option<u8>>::Pending
        });
        pipeline.read(FromStream::new(silent)).discard();
        options.checkpoints.stop_timeout = millis(50);
        let job = pipeline.spawn(&options).unwrap();
        was_polled.recv().unwrap();
        job.stop();
        assert_eq!(job.wait().unwrap().ending, Ending::Stopped);
    };
    std::thread::scope(|scope| {
        setups().for_each(|options| drop(scope.spawn(move || stop(options))))
    });
}

/// The pause lets the combined elements reach the grouping before the input ends.
#[test]
fn an_early_pane_waits_for_the_end_of_its_period_by_the_wall_clock() {
    for options in setups() {
        let (pipeline, (events, receiver)) = (Pipeline::new(), mpsc::channel());
        let source = LiveIter::new(receiver)
            .event_time(|&second| Timestamp::from_secs(second))
            .watermark_lag(secs(1));
        let window =
            Window::fixed(secs(10)).trigger(AtWatermark.early(AtPeriod(days(100_000))).late(Never));
        let window = window.mode(Mode::Accumulating).too_late(TooLate::Fail);
        let panes = pipeline
            .read(source)
            .window_into(window)
            .sum_globally()
            .with_panes();
        let panes = panes
            .map(|pane| (pane.timing == Timing::OnTime, pane.value))
            .collect();
        let job = pipeline.spawn(&options).unwrap();
        for second in [1, 2] {
            events.send(second).unwrap();
            std::thread::sleep(millis(30));
        }
        drop(events);
        job.wait().unwrap();
        assert_eq!(panes.take(), [(true, 3)]);
    }
}
