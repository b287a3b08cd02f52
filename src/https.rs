//! JSON over HTTP or HTTPS, to one server. It follows no redirect and uses no proxy.

use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::CertifiedKey;
use serde_json::Value;
use ureq::config::Config;
use ureq::http::{Method, Request, Uri};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

use crate::error::{Result, bail, ensure, error};

const TIMEOUT: Duration = Duration::from_secs(10);
const SYSTEM_AUTHORITIES: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Certificates and keys are in PEM.
#[derive(Default)]
pub struct Tls<'a> {
    /// `None` stands for the system's.
    pub authorities: Option<&'a [u8]>,
    pub skip_verification: bool,
    /// A certificate and its key.
    pub identity: Option<(&'a [u8], &'a [u8])>,
    /// The name in the server's certificate, if it is not that in the address.
    pub server_name: Option<&'a str>,
}

pub struct Client {
    agent: ureq::Agent,
    address: String,
    base: String,
}

/// Leads every name to one address.
#[derive(Debug)]
struct Pinned(Uri);

impl Resolver for Pinned {
    fn resolve(&self, _: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        DefaultResolver::default().resolve(&self.0, config, timeout)
    }
}

fn certificates(pem: &[u8]) -> Vec<Certificate<'static>> {
    let certificate = |item| if let Ok(PemItem::Certificate(found)) = item { Some(found) } else { None };
    ureq::tls::parse_pem(pem).map_while(|item| item.is_ok().then_some(item)).filter_map(certificate).collect()
}

#[allow(deprecated, reason = "the other provider brings a large C build, for a few small requests")]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// ureq panics on a pair that rustls refuses, so rustls is asked first.
fn identity(chain: &[u8], key: &[u8]) -> Result<ClientCert> {
    let chain = certificates(chain);
    ensure!(!chain.is_empty(), Precondition, "the client certificate is not in PEM");
    let (Ok(der), Ok(key)) = (PrivateKeyDer::from_pem_slice(key), PrivateKey::from_pem(key)) else {
        bail!(Precondition, "the client key is not in PEM, or has a passphrase");
    };
    let ders = chain.iter().map(|certificate| certificate.der().to_vec().into()).collect();
    CertifiedKey::from_der(ders, der, &provider())
        .map_err(|cause| error!(Precondition, "the client key does not go with the client certificate: {cause}"))?;
    Ok(ClientCert::new_with_certs(&chain, key))
}

impl Client {
    pub fn new(address: &str, tls: &Tls<'_>) -> Result<Self> {
        let address = address.trim().trim_end_matches('/').to_owned();
        let uri = address.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let uri = uri.ok_or_else(|| error!(Precondition, "{address:?} is not an http:// or https:// address"))?;
        let base = match (tls.server_name, uri.host()) {
            (Some(name), Some(host)) if uri.scheme_str() == Some("https") => {
                address.replacen(&format!("//{host}"), &format!("//{name}"), 1)
            }
            _ => address.clone(),
        };
        let roots = match tls.authorities {
            Some(pem) => certificates(pem),
            None => certificates(&std::fs::read(SYSTEM_AUTHORITIES).unwrap_or_default()),
        };
        ensure!(
            tls.authorities.is_none() || !roots.is_empty(),
            Precondition,
            "the CA for {address} is no certificate in PEM"
        );
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::from(roots))
            .disable_verification(tls.skip_verification)
            .client_cert(
                tls.identity
                    .map(|(chain, key)| identity(chain, key))
                    .transpose()
                    .map_err(|error| error.about(&address))?,
            )
            .unversioned_rustls_crypto_provider(Arc::new(provider()));
        let config = Config::builder()
            .tls_config(tls.build())
            .timeout_global(Some(TIMEOUT))
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false);
        Ok(Self {
            agent: ureq::Agent::with_parts(config.build(), DefaultConnector::default(), Pinned(uri)),
            address,
            base,
        })
    }

    /// Returns the status, and the body if that is JSON. No error repeats a header or a body.
    pub fn send(
        &self,
        method: Method,
        path: &str,
        headers: &[(&str, &str)],
        body: Option<&Value>,
    ) -> Result<(u16, Value)> {
        let unusable =
            |_| error!(Precondition, "{}{path} is no valid URL, or its token has stray characters", self.address);
        let mut request = Request::builder().method(method).uri(format!("{}{path}", self.base));
        for (name, value) in headers.iter().filter(|(_, value)| !value.is_empty()) {
            request = request.header(*name, *value);
        }
        let reply = match body {
            Some(body) => self
                .agent
                .run(request.header("content-type", "application/json").body(body.to_string()).map_err(unusable)?),
            None => self.agent.run(request.body(()).map_err(unusable)?),
        };
        let read = reply.and_then(|mut reply| Ok((reply.status().as_u16(), reply.body_mut().read_to_vec()?)));
        let (status, bytes) =
            read.map_err(|cause| error!(Unavailable, "cannot reach {}{path}: {cause}", self.address))?;
        Ok((status, serde_json::from_slice(&bytes).unwrap_or_default()))
    }
}
