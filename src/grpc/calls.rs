//! What every call goes through: a span, its turn, a thread to block on, a deadline, a log line.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::{RwLock, oneshot};
use tokio::time::{sleep, timeout};
use tonic::{Code, Request, Response, Status};
use tracing::field::{Empty, display};
use tracing::{Instrument, Span, debug, info, warn};

use super::call_metrics::CallMetrics;
use super::turns::Turns;
use crate::error::{Result, bail, error};
use crate::progress::Progress;

/// For a caller that sets none.
const DEFAULT_DEADLINE: Duration = Duration::from_secs(120);
/// How long a call waits for another on the same volume before it answers ABORTED.
const SAME_VOLUME_PATIENCE: Duration = Duration::from_secs(2);
const THREADS_PER_LANE: usize = 32;

pub type Reply<T> = Result<Response<T>, Status>;

/// Work that may block.
pub struct Job<T> {
    /// The volume's name or ID.
    pub subject: String,
    /// Jobs that hang on the same thing share a lane, so that they cannot take all threads.
    pub lane: String,
    /// Jobs that change things name their service here, and take turns on each subject.
    pub changes: Option<&'static str>,
    pub work: Box<dyn FnOnce() -> Result<T> + Send>,
}

pub struct Calls {
    count: AtomicU64,
    subjects: Turns,
    lanes: Turns,
    /// Held for reading by all running work.
    running: Arc<RwLock<()>>,
    slow_interval: Option<Duration>,
    metrics: CallMetrics,
}

impl Calls {
    pub fn new(slow_interval: Option<Duration>, metrics: CallMetrics) -> Self {
        Self {
            count: AtomicU64::new(1),
            subjects: Turns::new(1),
            lanes: Turns::new(THREADS_PER_LANE),
            running: Arc::default(),
            slow_interval,
            metrics,
        }
    }

    pub async fn finished(&self) {
        drop(self.running.write().await);
    }

    /// For an answer that is known at once.
    pub fn answer<T>(&self, method: &'static str, value: T) -> Reply<T> {
        self.span(method).in_scope(|| debug!("ok"));
        self.metrics.tally(method).code = Code::Ok;
        Ok(Response::new(value))
    }

    pub async fn serve<R, T: Send + 'static>(
        &self,
        method: &'static str,
        request: Request<R>,
        plan: impl FnOnce(R) -> Result<Job<T>>,
    ) -> Reply<T> {
        let (span, started, patience) = (self.span(method), Instant::now(), patience(&request));
        let mut tally = self.metrics.tally(method);
        let job = span.in_scope(|| plan(request.into_inner()));
        let changes = job.as_ref().is_ok_and(|job| job.changes.is_some());
        let outcome = match job {
            Ok(job) => self.run_until(patience, job).instrument(span.clone()).await.map_err(Status::from),
            Err(refusal) => Err(refusal.into()),
        };
        let (_span, ms) = (span.enter(), u64::try_from(started.elapsed().as_millis()).unwrap_or(u64::MAX));
        match &outcome {
            Ok(_) if changes => info!(ms, "ok"),
            Ok(_) => debug!(ms, "ok"),
            Err(status) => warn!(ms, code = ?status.code(), "{}", status.message()),
        }
        tally.code = outcome.as_ref().map_or_else(Status::code, |_| Code::Ok);
        outcome.map(Response::new)
    }

    fn span(&self, method: &'static str) -> Span {
        tracing::info_span!("call", method, n = self.count.fetch_add(1, Ordering::Relaxed), volume = Empty)
    }

    async fn run_until<T: Send + 'static>(&self, patience: Duration, job: Job<T>) -> Result<T> {
        Span::current()
            .record("volume", display(job.subject.chars().take(200).flat_map(char::escape_debug).collect::<String>()));
        let progress = Progress::new("starting");
        tokio::select! {
            biased;
            outcome = self.run(job, &progress, patience) => outcome,
            () = sleep(patience) => bail!(Unavailable, "not done by the deadline: {progress}; a retry will finish it, and `ceph status` shows whether Ceph is slow or down"),
            never = self.report_slowness(&progress) => never,
        }
    }

    async fn run<T: Send + 'static>(&self, job: Job<T>, progress: &Progress, patience: Duration) -> Result<T> {
        let (operation, mut own_turn) = (self.metrics.begin(), None);
        if let Some(service) = job.changes {
            let ticket = self.subjects.ticket(&format!("{service} {}", job.subject));
            let turn = timeout(SAME_VOLUME_PATIENCE.min(patience / 2), ticket.turn(progress)).await;
            own_turn =
                Some(turn.map_err(|_| error!(Busy, "an earlier call on this volume has been {}", ticket.ahead()))?);
        }
        let lane = self.lanes.ticket(&job.lane);
        progress.set(format!("queueing behind {THREADS_PER_LANE} calls (the last is {})", lane.ahead()));
        let guards = (operation, own_turn, lane.turn(progress).await, self.running.clone().read_owned().await);
        progress.set("starting".to_owned());

        // The work cannot be cancelled, so it keeps the guards when its caller gives up.
        let (sender, receiver) = oneshot::channel();
        let (span, progress) = (Span::current(), progress.clone());
        tokio::task::spawn_blocking(move || {
            let _span = span.enter();
            let outcome = progress.follow(job.work);
            drop(guards);
            match sender.send(outcome) {
                Ok(()) => {}
                Err(Ok(_)) => info!("ok, after the caller had left"),
                Err(Err(error)) => warn!("after the caller had left: {error}"),
            }
        });
        receiver.await.unwrap_or_else(|_| Err(error!(Unavailable, "the call panicked; see the driver's log")))
    }

    async fn report_slowness<T>(&self, progress: &Progress) -> T {
        let Some(interval) = self.slow_interval else { return pending().await };
        loop {
            sleep(interval).await;
            warn!("slow: {progress}");
        }
    }
}

/// A little less than the caller's deadline, so that the answer still reaches it.
fn patience<R>(request: &Request<R>) -> Duration {
    let header = request.metadata().get("grpc-timeout").and_then(|value| value.to_str().ok());
    let deadline = header.and_then(parse_timeout).unwrap_or(DEFAULT_DEADLINE);
    deadline - (deadline / 10).min(Duration::from_secs(1))
}

pub fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}
