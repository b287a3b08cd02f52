//! Limits how many calls work on one thing at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::progress::{Progress, lock};

struct Queue {
    places: Arc<Semaphore>,
    /// What the latest caller to get a place is doing.
    latest: Mutex<Option<Progress>>,
}

/// One queue for each key, which exists for as long as a call holds or awaits a place in it.
pub struct Turns {
    places: usize,
    queues: Mutex<HashMap<String, Weak<Queue>>>,
}

pub struct Ticket(Arc<Queue>);

/// Gives the place back when it is dropped.
pub struct Turn {
    _permit: Option<OwnedSemaphorePermit>,
    _queue: Arc<Queue>,
}

impl Turns {
    pub fn new(places: usize) -> Self {
        Self { places, queues: Mutex::default() }
    }

    pub fn ticket(&self, key: &str) -> Ticket {
        let mut queues = lock(&self.queues);
        if let Some(queue) = queues.get(key).and_then(Weak::upgrade) {
            return Ticket(queue);
        }
        if queues.len() == queues.capacity() {
            queues.retain(|_, queue| queue.strong_count() > 0);
        }
        let queue = Arc::new(Queue { places: Arc::new(Semaphore::new(self.places)), latest: Mutex::default() });
        queues.insert(key.to_owned(), Arc::downgrade(&queue));
        Ticket(queue)
    }
}

impl Ticket {
    pub async fn turn(&self, progress: &Progress) -> Turn {
        // It fails only on a closed semaphore, and these are never closed.
        let permit = self.0.places.clone().acquire_owned().await.ok();
        *lock(&self.0.latest) = Some(progress.clone());
        Turn { _permit: permit, _queue: self.0.clone() }
    }

    /// What the call ahead is doing.
    pub fn ahead(&self) -> String {
        lock(&self.0.latest).as_ref().map_or_else(|| "starting".to_owned(), ToString::to_string)
    }
}
