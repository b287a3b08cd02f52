//! The Secrets that the config names, read from Kubernetes at most twice a minute.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::config::{SecretRef, Secrets};
use crate::error::{Result, System};
use crate::kubernetes;

const LIFETIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct SecretCache(Mutex<HashMap<SecretRef, (Instant, Secrets)>>);

impl SecretCache {
    /// While Kubernetes does not answer, the last value stays in use.
    pub fn get(&self, reference: &SecretRef) -> Result<Secrets> {
        let earlier = self.0.lock().get(reference).cloned();
        let secrets = match earlier {
            Some((read_at, secrets)) if read_at.elapsed() < LIFETIME => return Ok(secrets),
            earlier => match (kubernetes::whole_secret(&reference.namespace, &reference.name), earlier) {
                (Err(failure), Some((_, secrets))) if failure.is_outage_of(System::Kubernetes) => secrets,
                (read, _) => read?.into(),
            },
        };
        self.0.lock().insert(reference.clone(), (Instant::now(), secrets.clone()));
        Ok(secrets)
    }
}
