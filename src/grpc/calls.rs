//! What every call goes through: a span, the permit for its volume, a thread to block on, a deadline and a log line.

use std::collections::HashMap;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{RwLock, oneshot};
use tokio::time::{sleep, timeout};
use tonic::{Code, Request, Response, Status};
use tracing::field::{Empty, display};
use tracing::{Instrument, Span, debug, info, warn};

use super::call_metrics::CallMetrics;
use super::queues::{LatestCall, Queue, Queues};
use crate::error::{Error, Kind, Result, bail, error};
use crate::fail_point;
use crate::limiter::Limiter;
use crate::progress::Progress;
use crate::session::ClusterHealth;

/// A caller that sets no deadline, as Nomad, does not retry either. So a change is repeated for it: for this long
/// while other work is in its way, and this often after any other failure that may pass.
const BUSY_TIMEOUT: Duration = Duration::from_secs(600);
const RETRIES: u32 = 2;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long a call waits for another on the same volume before it answers ABORTED.
const SAME_VOLUME_TIMEOUT: Duration = Duration::from_secs(2);
const KNOWN_CLAIMS: usize = 4096;

pub type Reply<T> = Result<Response<T>, Status>;

/// Work that may block.
pub struct Job<T> {
    /// The volume's name or ID.
    pub subject: String,
    pub queue: Queue,
    /// A job that changes something names its service here. A service runs only one such job on a subject at a time.
    pub changes: Option<&'static str>,
    pub work: Box<dyn FnOnce() -> Result<T> + Send>,
}

/// Is dropped with the call, however that ends.
struct Caller<'a>(&'a Progress);

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.0.awaited_for(Duration::ZERO);
    }
}

pub struct Calls {
    count: AtomicU64,
    /// Has one permit for each service and subject.
    subjects: Limiter<(&'static str, String), LatestCall>,
    queues: Queues,
    /// Held for reading by all running work.
    running: Arc<RwLock<()>>,
    slow_interval: Option<Duration>,
    metrics: CallMetrics,
    /// The claims of the volumes that calls have looked up, for the log of those that look up nothing.
    claims: Mutex<HashMap<String, String>>,
}

impl Calls {
    pub fn new(slow_interval: Option<Duration>, metrics: CallMetrics, health: Arc<ClusterHealth>) -> Self {
        Self {
            count: AtomicU64::new(1),
            subjects: Limiter::default(),
            queues: Queues::new(health),
            running: Arc::default(),
            slow_interval,
            metrics,
            claims: Mutex::default(),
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

    pub async fn serve<R: Clone, T: Send + 'static>(
        &self,
        method: &'static str,
        request: Request<R>,
        plan: impl Fn(R) -> Result<Job<T>>,
    ) -> Reply<T> {
        let (span, started, time_allowed) = (self.span(method), Instant::now(), time_allowed_by(&request));
        let mut tally = self.metrics.tally(method);
        let (wire, mut changes, mut retries) = (request.into_inner(), false, 0..RETRIES);
        let outcome = loop {
            let job = match span.in_scope(|| plan(wire.clone())) {
                Ok(job) => job,
                Err(refusal) => break Err(refusal.into()),
            };
            changes = job.changes.is_some();
            let (subject, progress) = (job.subject.clone(), Progress::new("starting"));
            let outcome = self.run_until(time_allowed, job, &progress).instrument(span.clone()).await;
            span.in_scope(|| self.share_claim(subject, &progress));
            tally.cluster = progress.cluster();
            let mut may_pass = |error: &&Error| match error.kind() {
                _ if !changes || time_allowed.is_some() => false,
                Kind::Busy => started.elapsed() < BUSY_TIMEOUT,
                kind => kind == Kind::Unavailable && retries.next().is_some(),
            };
            match outcome.as_ref().err().filter(&mut may_pass) {
                Some(error) => span.in_scope(|| info!("trying again, since the caller has no deadline: {error}")),
                None => break outcome.map_err(Status::from),
            }
            drop(outcome);
            fail_point::named("call.retry");
            sleep(RETRY_PAUSE).await;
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

    /// Remembers the claim that a call has found, or else gives it the one that is known.
    fn share_claim(&self, subject: String, progress: &Progress) {
        let mut claims = self.claims.lock();
        match progress.claim() {
            None => claims.get(&subject).cloned().into_iter().for_each(|claim| progress.set_claim(claim)),
            Some(claim) if claim.is_empty() || subject.is_empty() => {}
            Some(claim) => {
                if claims.len() >= KNOWN_CLAIMS {
                    claims.clear();
                }
                claims.insert(subject, claim);
            }
        }
    }

    fn span(&self, method: &'static str) -> Span {
        tracing::info_span!(
            "call",
            method,
            n = self.count.fetch_add(1, Ordering::Relaxed),
            volume = Empty,
            claim = Empty
        )
    }

    async fn run_until<T: Send + 'static>(
        &self,
        time_allowed: Option<Duration>,
        job: Job<T>,
        progress: &Progress,
    ) -> Result<T> {
        Span::current()
            .record("volume", display(job.subject.chars().take(200).flat_map(char::escape_debug).collect::<String>()));
        match time_allowed {
            Some(time_allowed) => progress.awaited_for(time_allowed),
            None => progress.awaited_to_the_end(),
        }
        let time_allowed = time_allowed.unwrap_or(Duration::MAX);
        let _caller = Caller(progress);
        tokio::select! {
            biased;
            outcome = self.run(job, progress, time_allowed) => outcome,
            () = sleep(time_allowed) => bail!(Unavailable, "not done by the deadline: {progress}; a retry will finish it, and `ceph status` shows whether Ceph is slow or down"),
            never = self.report_slowness(progress) => never,
        }
    }

    async fn run<T: Send + 'static>(&self, job: Job<T>, progress: &Progress, time_allowed: Duration) -> Result<T> {
        let operation = self.metrics.begin();
        let mut subject_permit = None;
        if let Some(service) = job.changes {
            let semaphore = self.subjects.semaphore((service, job.subject), 1);
            let longest_wait = SAME_VOLUME_TIMEOUT.min(time_allowed / 2);
            let Ok(permit) = timeout(longest_wait, LatestCall::acquire(&semaphore, progress)).await else {
                bail!(Busy, "an earlier call on this volume has been {}", semaphore.state.activity());
            };
            subject_permit = Some(permit);
        }
        let call_permit = self.queues.acquire(job.queue, progress).await;
        let guards = (operation, subject_permit, self.running.clone().read_owned().await);
        progress.set("starting".to_owned());

        // The work cannot be cancelled, so it keeps the guards when its caller gives up.
        let (sender, receiver) = oneshot::channel();
        let (span, progress) = (Span::current(), progress.clone());
        tokio::task::spawn_blocking(move || {
            let _span = span.enter();
            let outcome = progress.follow(job.work);
            call_permit.finish(&outcome);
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
fn time_allowed_by<R>(request: &Request<R>) -> Option<Duration> {
    let header = request.metadata().get("grpc-timeout").and_then(|value| value.to_str().ok());
    let deadline = header.and_then(parse_timeout)?;
    Some(deadline - (deadline / 10).min(Duration::from_secs(1)))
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
