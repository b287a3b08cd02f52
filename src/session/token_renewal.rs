//! Keeps a Vault token among the credentials alive while no volume needs it.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::Backend;
use crate::config::Secrets;
use crate::error::{Context, Result};
use crate::kms::renew_vault_tokens;

/// A new token may have a shorter life than the last, and a renewal may have failed.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(300);

pub fn start_token_renewal(backend: Arc<Backend>) -> Result<()> {
    let renew = move || {
        loop {
            let (config, none) = (&backend.config, Secrets::default());
            let of_cluster = |id| renew_vault_tokens(&backend.kms, &|name| config.key_secret(&id, &none, name));
            let life = config.cluster_ids().into_iter().filter_map(of_cluster).min();
            thread::sleep(life.map_or(LONGEST_PAUSE, |life| (life / 3).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)));
        }
    };
    thread::Builder::new().name("token".to_owned()).spawn(renew).map(drop).context("start renewing Vault's tokens")
}
