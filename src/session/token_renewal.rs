//! Renews the Vault tokens in the driver's credentials, so that a token does not expire while no volume uses it.

use std::sync::Arc;
use std::time::Duration;

use super::Backend;
use crate::config::Secrets;
use crate::error::Result;
use crate::kms::renew_vault_tokens;
use crate::periodic::{NextRun, PeriodicTask};

/// Renewals run at least this often, because a new token may have a shorter life than the previous token, and a renewal
/// may have failed.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(300);

pub fn start_token_renewal(backend: Arc<Backend>) -> Result<()> {
    PeriodicTask::new("token", LONGEST_PAUSE).spawn(move || renew_tokens(&backend))?;
    Ok(())
}

/// Renews the tokens of all clusters. The next run comes after a third of the shortest token's life.
fn renew_tokens(backend: &Backend) -> NextRun {
    let no_secrets = Secrets::default();
    let mut pause = LONGEST_PAUSE;
    for cluster in backend.config.cluster_ids() {
        let find_secret = |name: &str| backend.config.key_secret(&cluster, &no_secrets, name);
        if let Some(life) = renew_vault_tokens(&backend.kms, &find_secret) {
            pause = pause.min(life / 3);
        }
    }
    NextRun::After(pause.max(SHORTEST_PAUSE))
}
