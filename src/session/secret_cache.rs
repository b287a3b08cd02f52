//! Caches the Secrets that the config names, so that each Secret is read from Kubernetes about twice a minute at most.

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
    /// Returns the content of a Secret. While Kubernetes does not answer, the last known content stays in use.
    pub fn get(&self, reference: &SecretRef) -> Result<Secrets> {
        let cached = self.0.lock().get(reference).cloned();
        if let Some((read_at, secrets)) = &cached
            && read_at.elapsed() < LIFETIME
        {
            return Ok(secrets.clone());
        }

        let secrets: Secrets = match kubernetes::secret_texts(&reference.namespace, &reference.name) {
            Ok(content) => content.into(),
            Err(failure) => match cached {
                Some((_, secrets)) if failure.is_outage_of(System::Kubernetes) => secrets,
                _ => return Err(failure),
            },
        };
        self.0.lock().insert(reference.clone(), (Instant::now(), secrets.clone()));
        Ok(secrets)
    }
}
