//! A stub of Vault's key-value store on loopback, for tests that must keep keys outside Ceph without `--all`.

use std::collections::BTreeMap;
use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::support::Lab;
use crate::support::clouds::{Request, encode, read_request};

pub struct VaultStub {
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    secrets: BTreeMap<String, Value>,
    refuses_writes: bool,
}

impl VaultStub {
    /// The ID of its entry in the KMS config.
    pub const KMS: &str = "stub";

    /// Also writes the lab's KMS config and token.
    pub fn for_lab(lab: &Lab) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        lab.write_kms(
            &json!({Self::KMS: {"encryptionKMSType": "vault", "vaultAddress": address, "vaultBackend": "kv"}}),
        );
        fs::write(lab.path("credentials/east/vaultToken"), "token").unwrap();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let state = shared.clone();
                thread::spawn(move || serve(&state, socket));
            }
        });
        Self { state }
    }

    pub fn names(&self) -> Vec<String> {
        self.state.lock().unwrap().secrets.keys().cloned().collect()
    }

    pub fn passphrase(&self, name: &str) -> Option<String> {
        let state = self.state.lock().unwrap();
        Some(state.secrets.get(name)?["data"]["passphrase"].as_str()?.to_owned())
    }

    /// While this is set, the stub answers 503 to each request that would store or remove a key.
    pub fn refuse_writes(&self, refuses: bool) {
        self.state.lock().unwrap().refuses_writes = refuses;
    }
}

fn serve(state: &Mutex<State>, mut socket: TcpStream) {
    let Some(request) = read_request(&mut BufReader::new(&socket)) else { return };
    let reply = answer(&mut state.lock().unwrap(), &request);
    // The caller may have been killed.
    let _ = socket.write_all(&encode(reply));
}

fn answer(state: &mut State, request: &Request) -> (u16, Value) {
    let Some(name) = request.path.strip_prefix("/v1/secret/") else { return (404, json!({})) };
    let name = percent_decode_str(name).decode_utf8().unwrap().into_owned();
    match request.method.as_str() {
        "GET" => match state.secrets.get(&name) {
            Some(secret) => (200, json!({"data": secret})),
            None => (404, json!({})),
        },
        _ if state.refuses_writes => (503, json!({"errors": ["Vault is sealed"]})),
        "DELETE" => {
            state.secrets.remove(&name);
            (200, json!({}))
        }
        _ => {
            state.secrets.insert(name, serde_json::from_slice(&request.body).unwrap());
            (200, json!({}))
        }
    }
}
