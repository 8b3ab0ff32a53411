//! The leader's side of the post: a thread that keeps exchanging letters, and the news that waits for it.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use panewise_sdk::Result;

use panewise_cluster::frame::{ChildFrame, HostFrame};
use panewise_cluster::process::{HostSender, host_gone, unexpected_frame};
use panewise_cluster::{ClientLink, JobEvent};
use panewise_runner::sync::lock;

use crate::relay_message::{Letter, SILENCE, append_event};

/// Flink's calls carry 10 MiB at most.
const PARCEL: usize = 2 << 20;
/// The wait between two letters doubles from the first to the second while nothing happens.
const POLLS: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(100)];

struct Desk {
    /// All news that has not been acknowledged.
    stream: VecDeque<u8>,
    /// The flags of the leader's letters, and of the program's.
    own: u8,
    wishes: u8,
    /// When the program last gave a sign of life, if there is one that follows the job.
    heard: Option<Instant>,
}

impl Desk {
    fn is_followed(&self) -> bool {
        self.heard.is_some_and(|heard| heard.elapsed() < SILENCE)
    }
}

#[derive(Clone)]
pub(crate) struct Courier(Arc<(Mutex<Desk>, Condvar)>);

impl Courier {
    pub(crate) fn start(
        token: u32,
        is_followed: bool,
        outlet: HostSender,
        answers: Receiver<HostFrame>,
    ) -> Result<Self> {
        let desk = Desk {
            stream: VecDeque::new(),
            own: 0,
            wishes: 0,
            heard: is_followed.then(Instant::now),
        };
        let courier = Self(Arc::new((desk.into(), Condvar::new())));
        let own = courier.clone();
        thread::Builder::new()
            .name("panewise-courier".into())
            .spawn(move || own.go(token, &outlet, &answers))?;
        Ok(courier)
    }

    fn desk(&self) -> MutexGuard<'_, Desk> {
        lock(&self.0.0)
    }

    fn go(&self, token: u32, outlet: &HostSender, answers: &Receiver<HostFrame>) -> Result<()> {
        let mut letter = Letter {
            parcel: u64::from(token) << 32,
            sign: u64::from(token) + 1,
            ..Letter::default()
        };
        let (mut pause, mut sign) = (POLLS[0], 0);
        loop {
            let desk = self.desk();
            if letter.content.is_empty() && !desk.stream.is_empty() {
                letter.content.extend(desk.stream.iter().take(PARCEL));
                (letter.parcel, pause) = (letter.parcel.wrapping_add(1), POLLS[0]);
            }
            letter.flags = desk.own;
            let is_needed = desk.heard.is_some() || desk.own != 0;
            drop(desk);
            let mut answer = None;
            if is_needed {
                outlet.send_frame(&ChildFrame::Relay(letter.write().into()))?;
                let HostFrame::RelayAnswer(bytes) = answers.recv().map_err(host_gone)? else {
                    return Err(unexpected_frame());
                };
                answer = Letter::read(&bytes).filter(|answer| answer.is_from_program);
            }
            let mut desk = self.desk();
            if let Some(answer) = answer {
                desk.wishes = answer.flags;
                if std::mem::replace(&mut sign, answer.sign) != answer.sign {
                    desk.heard = Some(Instant::now());
                }
                if answer.parcel == letter.parcel {
                    desk.stream
                        .drain(..std::mem::take(&mut letter.content).len());
                    self.0.1.notify_all();
                }
            }
            let is_idle = |desk: &mut Desk| {
                desk.own == letter.flags && (desk.stream.is_empty() || !letter.content.is_empty())
            };
            drop(self.0.1.wait_timeout_while(desk, pause, is_idle));
            pause = POLLS[1].min(pause + pause / 2);
        }
    }

    pub(crate) fn wishes(&self) -> u8 {
        self.desk().wishes
    }

    pub(crate) fn set(&self, flag: u8, is_set: bool) {
        let mut desk = self.desk();
        desk.own = if is_set {
            desk.own | flag
        } else {
            desk.own & !flag
        };
        self.0.1.notify_all();
    }

    /// Waits until at most this many bytes have not reached the program, or that has gone.
    fn wait_until(&self, left: usize) {
        let mut desk = self.desk();
        while desk.stream.len() > left && desk.is_followed() {
            desk = self
                .0
                .1
                .wait_timeout(desk, POLLS[1])
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }
}

impl ClientLink for Courier {
    /// Waits while much is unsent, which holds the job back.
    fn send(&self, event: JobEvent) -> Result<()> {
        append_event(&event, &mut self.desk().stream)?;
        self.0.1.notify_all();
        self.wait_until(2 * PARCEL);
        Ok(())
    }

    fn flush(&self) {
        self.wait_until(0);
    }

    fn is_connected(&self) -> bool {
        self.desk().is_followed()
    }
}
