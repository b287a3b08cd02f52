//! Keeps a KMS that hangs from taking the threads that other volumes need, and names it in its errors.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::config::{Login, ProviderKind};
use crate::error::{Kind, Result, System, error};
use crate::progress::{poll, step};

const CALLS_AT_ONCE: usize = 8;
/// With no answer to any call for this long, further ones do not wait.
const SILENCE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(30);

static LOADS: Mutex<BTreeMap<String, Load>> = Mutex::new(BTreeMap::new());

struct Load {
    calls: usize,
    /// The last answer, or else the start of the first call.
    heard: Instant,
}

pub struct Gate {
    name: String,
    /// `None` if it calls nobody.
    server: Option<String>,
}

struct Call<'a>(&'a str);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let mut loads = LOADS.lock();
        loads.entry(self.0.to_owned()).and_modify(|load| load.calls -= 1);
        loads.retain(|_, load| load.calls > 0);
    }
}

impl Gate {
    pub fn new(id: &str, kind: ProviderKind, tenant: &str) -> Self {
        let server = match kind {
            ProviderKind::Passphrase | ProviderKind::Metadata => None,
            // Each tenant may have a server of its own.
            ProviderKind::Vault(Login::TenantToken | Login::TenantAccount) => Some(format!("{id} {tenant}")),
            _ => Some(id.to_owned()),
        };
        Self { name: format!("KMS {id:?}"), server }
    }

    pub fn pass<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(server) = &self.server else { return work().map_err(|error| error.about(&self.name)) };
        step(format_args!("waiting for {}", self.name));
        let outcome = enter(server).and_then(|_call| {
            let outcome = work();
            if !outcome.as_ref().is_err_and(|error| error.kind() == Kind::Unavailable) {
                LOADS.lock().entry(server.clone()).and_modify(|load| load.heard = Instant::now());
            }
            outcome
        });
        outcome.map_err(|error| error.caused_by(System::Kms).about(&self.name))
    }
}

fn enter(server: &str) -> Result<Call<'_>> {
    let refusal = || error!(Unavailable, "it has not answered {CALLS_AT_ONCE} earlier calls; retry");
    let attempt = || {
        let mut loads = LOADS.lock();
        let load = loads.entry(server.to_owned()).or_insert_with(|| Load { calls: 0, heard: Instant::now() });
        if load.calls < CALLS_AT_ONCE {
            load.calls += 1;
            return Ok(Some(Call(server)));
        }
        if load.heard.elapsed() < SILENCE { Ok(None) } else { Err(refusal()) }
    };
    poll(PATIENCE, attempt)?.ok_or_else(refusal)
}
