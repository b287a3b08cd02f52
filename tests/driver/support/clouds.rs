//! An HTTP proxy on loopback that answers in place of the clouds' key services. Azure and IBM are stubs, and requests
//! for AWS go to moto.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RSA_PSS_2048_8192_SHA256, UnparsedPublicKey};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const LOGIN: &str = "https://login.microsoftonline.com/tenant";
/// The access token that the stubs issue. IBM's client parses it, so it is a JWT that expires in 2096.
const BEARER: &str = "Bearer eyJhbGciOiJub25lIn0.eyJpYXQiOjAsImV4cCI6NDAwMDAwMDAwMH0.a-short-lived-token0";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Behaviour {
    #[default]
    Healthy,
    /// Accepts requests and does not answer them.
    Hanging,
    /// Answers every request with this HTTP status.
    Failing(u16),
}

#[derive(Default)]
pub struct State {
    pub behaviour: Behaviour,
    pub secrets: BTreeMap<String, String>,
    deleted: BTreeMap<String, String>,
    /// The keys that the IBM stub has wrapped. Each ciphertext maps to its plaintext and its associated data.
    pub wrapped: BTreeMap<String, (String, Value)>,
    pub requests: usize,
}

pub struct Clouds {
    pub proxy: String,
    pub state: Arc<Mutex<State>>,
}

pub struct Request {
    pub method: String,
    pub path: String,
    headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

struct Server {
    state: Arc<Mutex<State>>,
    tls: Arc<ServerConfig>,
    certificate: CertificateDer<'static>,
    public_key: Vec<u8>,
    moto: String,
}

impl Clouds {
    /// Starts the proxy. `dir` is the directory in which `scripts/lab/key-servers` has put the certificates and keys.
    pub fn start(dir: &Path, moto: String) -> Self {
        let certificate = CertificateDer::from_pem_file(dir.join("lab.crt")).unwrap();
        #[allow(deprecated, reason = "as the driver")]
        let tls = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.clone()], PrivateKeyDer::from_pem_file(dir.join("lab.key")).unwrap());
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<State>>::default());
        let (proxy, public_key) =
            (format!("http://{}", listener.local_addr().unwrap()), fs::read(dir.join("public.der")).unwrap());
        let server = Arc::new(Server { state: state.clone(), tls: tls.unwrap().into(), certificate, public_key, moto });
        thread::spawn(move || {
            for (socket, server) in listener.incoming().flatten().zip(std::iter::repeat(server)) {
                thread::spawn(move || server.serve(socket));
            }
        });
        Self { proxy, state }
    }

    pub fn set(&self, behaviour: Behaviour) {
        self.state.lock().unwrap().behaviour = behaviour;
    }
}

pub fn read_request(stream: &mut impl BufRead) -> Option<Request> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        stream.read_until(b'\n', &mut head).ok().filter(|count| *count > 0)?;
    }
    let mut room = [httparse::EMPTY_HEADER; 64];
    let mut parsed = httparse::Request::new(&mut room);
    parsed.parse(&head).ok()?;
    let pairs =
        parsed.headers.iter().map(|it| (it.name.to_lowercase(), String::from_utf8_lossy(it.value).into_owned()));
    let headers = BTreeMap::from_iter(pairs);
    let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
    stream.read_exact(&mut body).ok()?;
    Some(Request { method: parsed.method?.to_owned(), path: parsed.path?.to_owned(), headers, body })
}

fn failure(status: u16, code: &str) -> (u16, Value) {
    (status, json!({"error": {"code": code, "message": code}}))
}

impl Server {
    fn serve(&self, mut socket: TcpStream) -> Option<()> {
        let first = read_request(&mut BufReader::new(&socket))?;
        // IBM's Go client does not use a proxy, so the tests give it the proxy's address as the address of the service.
        if first.method != "CONNECT" {
            return socket.write_all(&encode(self.key_protect(&first))).ok();
        }
        let host = first.path.replace(":443", "");
        socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").ok()?;
        let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(self.tls.clone()).ok()?, socket));
        let request = read_request(&mut stream)?;
        self.state.lock().unwrap().requests += 1;
        while self.state.lock().unwrap().behaviour == Behaviour::Hanging {
            thread::sleep(Duration::from_millis(100));
        }
        let behaviour = self.state.lock().unwrap().behaviour;
        let reply = match (behaviour, host.as_str()) {
            (Behaviour::Failing(status), _) => encode(failure(status, "Mood")),
            (_, "login.microsoftonline.com") => encode(self.azure_login(&request)),
            (_, "lab.vault.azure.net") => encode(self.azure_vault(&request)),
            (_, "iam.cloud.ibm.com") => encode(ibm_login(&request)),
            (_, "us-south.kms.cloud.ibm.com") => encode(self.key_protect(&request)),
            _ => self.ask_moto(&request)?,
        };
        stream.get_mut().write_all(&reply).ok()?;
        stream.get_mut().conn.send_close_notify();
        stream.get_mut().flush().ok()
    }

    fn ask_moto(&self, Request { method, path, headers, body }: &Request) -> Option<Vec<u8>> {
        let (mut moto, mut reply) = (TcpStream::connect(&self.moto).ok()?, Vec::new());
        let lines: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        moto.write_all(&[format!("{method} {path} HTTP/1.0\r\n{lines}\r\n").as_bytes(), body].concat()).ok()?;
        moto.read_to_end(&mut reply).ok().map(|_| reply)
    }

    fn azure_login(&self, request: &Request) -> (u16, Value) {
        let url = format!("{LOGIN}/oauth2/v2.0/token");
        if request.method == "GET" {
            let (authorize, issuer) = (format!("{LOGIN}/oauth2/v2.0/authorize"), format!("{LOGIN}/v2.0"));
            return (200, json!({"token_endpoint": url, "authorization_endpoint": authorize, "issuer": issuer}));
        }
        let form = BTreeMap::from_iter(form_urlencoded::parse(&request.body).into_owned());
        let (signed, signature) = form["client_assertion"].rsplit_once('.').unwrap();
        let decode = |part: &str| URL_SAFE_NO_PAD.decode(part.trim_end_matches('=')).unwrap();
        let parts: Vec<Value> = signed.split('.').map(|part| serde_json::from_slice(&decode(part)).unwrap()).collect();
        let (header, claims, now) = (&parts[0], &parts[1], SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64());
        let algorithm = if header["alg"] == "PS256" { &RSA_PSS_2048_8192_SHA256 } else { &RSA_PKCS1_2048_8192_SHA256 };
        // The older RS256 form of the assertion has no SHA-256 thumbprint of the certificate, so only its algorithm is
        // checked.
        let names_it = header["x5t#S256"].as_str().map_or(header["alg"] == "RS256", |text| {
            STANDARD.decode(text).unwrap_or_else(|_| decode(text)) == Sha256::digest(&self.certificate).to_vec()
        });
        let is_valid =
            UnparsedPublicKey::new(algorithm, &self.public_key).verify(signed.as_bytes(), &decode(signature)).is_ok()
                && names_it
                && (claims["aud"] == url || claims["aud"][0] == url)
                && (claims["iss"] == "client" && claims["sub"] == "client" && claims["exp"].as_f64() > Some(now))
                && form["scope"].contains("https://vault.azure.net/.default");
        if is_valid { (200, token()) } else { (401, json!({"error": "invalid_client"})) }
    }

    fn azure_vault(&self, request: &Request) -> (u16, Value) {
        if request.headers.get("authorization").is_none_or(|given| given != BEARER) {
            return failure(401, "Unauthorized");
        }
        let (path, query) = request.path.split_once('?').unwrap();
        let name = path.split('/').nth(2).unwrap().to_owned();
        if query != "api-version=7.6"
            || name.len() > 127
            || !name.chars().all(|c| c == '-' || c.is_ascii_alphanumeric())
        {
            return failure(400, "BadParameter");
        }
        let State { secrets, deleted, .. } = &mut *self.state.lock().unwrap();
        let found = match request.method.as_str() {
            "PUT" if deleted.contains_key(&name) => return failure(409, "Conflict"),
            "PUT" => {
                let value =
                    serde_json::from_slice::<Value>(&request.body).unwrap()["value"].as_str().unwrap().to_owned();
                secrets.insert(name.clone(), value.clone());
                Some(value)
            }
            "DELETE" => secrets.remove(&name).inspect(|value| _ = deleted.insert(name.clone(), value.clone())),
            "POST" => deleted.remove(&name).inspect(|value| _ = secrets.insert(name.clone(), value.clone())),
            _ => if path.starts_with("/secrets") { secrets } else { deleted }.get(&name).cloned(),
        };
        let id = format!("https://lab.vault.azure.net/secrets/{name}/1");
        found.map_or(failure(404, "SecretNotFound"), |value| (200, json!({"id": id, "value": value, "attributes": {}})))
    }

    fn key_protect(&self, request: &Request) -> (u16, Value) {
        let header = |name: &str| request.headers.get(name).map(String::as_str);
        if (header("authorization"), header("bluemix-instance")) != (Some(BEARER), Some("instance")) {
            return failure(401, "Unauthorized");
        }
        let (body, wrapped) =
            (serde_json::from_slice::<Value>(&request.body).unwrap(), &mut self.state.lock().unwrap().wrapped);
        match request.path.strip_prefix("/api/v2/keys/root-key/actions/") {
            Some("wrap") if body["plaintext"].as_str().is_some_and(|text| STANDARD.decode(text).is_ok()) => {
                let ciphertext = STANDARD.encode(format!("ciphertext {}", wrapped.len()));
                wrapped
                    .insert(ciphertext.clone(), (body["plaintext"].as_str().unwrap().to_owned(), body["aad"].clone()));
                (200, json!({"ciphertext": ciphertext}))
            }
            Some("unwrap") => {
                match wrapped.get(body["ciphertext"].as_str().unwrap()).filter(|(_, aad)| *aad == body["aad"]) {
                    Some((plaintext, _)) => (200, json!({"plaintext": plaintext})),
                    None => failure(400, "BadRequest"),
                }
            }
            _ => failure(400, "BadRequest"),
        }
    }
}

fn ibm_login(request: &Request) -> (u16, Value) {
    let form = BTreeMap::from_iter(form_urlencoded::parse(&request.body).into_owned());
    let is_valid = form["apikey"] == "api-key" && form["grant_type"] == "urn:ibm:params:oauth:grant-type:apikey";
    if is_valid { (200, token()) } else { (400, json!({"errorCode": "BXNIM0415E"})) }
}

fn token() -> Value {
    let (token, end) = (BEARER.strip_prefix("Bearer "), SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600);
    json!({"access_token": token, "refresh_token": "none", "token_type": "Bearer", "expires_in": 3600, "expiration": end})
}

pub fn encode((status, body): (u16, Value)) -> Vec<u8> {
    let (body, challenge) =
        (body.to_string(), format!(r#"Bearer authorization="{LOGIN}", resource="https://vault.azure.net""#));
    let headers = format!("content-type: application/json\r\nconnection: close\r\nwww-authenticate: {challenge}");
    format!("HTTP/1.1 {status} X\r\n{headers}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into_bytes()
}
