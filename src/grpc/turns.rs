//! Limits how many calls work on one thing at once.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::progress::Progress;

struct Queue {
    places: Arc<Semaphore>,
    /// What the latest caller to get a place is doing.
    latest: Mutex<Option<Progress>>,
}

/// One queue for each key, which exists for as long as a call holds or awaits a place in it.
#[derive(Default)]
pub struct Turns {
    queues: Mutex<HashMap<String, Weak<Queue>>>,
}

pub struct Ticket(Arc<Queue>);

/// Gives the place back when it is dropped.
pub struct Turn {
    _permit: Option<OwnedSemaphorePermit>,
    _queue: Arc<Queue>,
}

impl Turns {
    pub fn is_in_use(&self, key: &str) -> bool {
        self.queues.lock().get(key).is_some_and(|queue| queue.strong_count() > 0)
    }

    pub fn ticket(&self, key: &str, places: usize) -> Ticket {
        let mut queues = self.queues.lock();
        if let Some(queue) = queues.get(key).and_then(Weak::upgrade) {
            return Ticket(queue);
        }
        if queues.len() == queues.capacity() {
            queues.retain(|_, queue| queue.strong_count() > 0);
        }
        let queue = Arc::new(Queue { places: Arc::new(Semaphore::new(places)), latest: Mutex::default() });
        queues.insert(key.to_owned(), Arc::downgrade(&queue));
        Ticket(queue)
    }
}

impl Ticket {
    pub async fn turn(&self, progress: &Progress) -> Turn {
        // It fails only on a closed semaphore, and these are never closed.
        let permit = self.0.places.clone().acquire_owned().await.ok();
        *self.0.latest.lock() = Some(progress.clone());
        Turn { _permit: permit, _queue: self.0.clone() }
    }

    /// What the call ahead is doing.
    pub fn ahead(&self) -> String {
        self.0.latest.lock().as_ref().map_or_else(|| "starting".to_owned(), ToString::to_string)
    }
}
