//! A TCP address to listen on, in Go's spelling.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use crate::error::{Context, Result, error};

#[derive(Clone, Debug)]
pub struct ListenAddress {
    /// `None` for every address of the machine.
    pub ip: Option<IpAddr>,
    pub port: u16,
}

impl ListenAddress {
    /// An IPv6 address needs no brackets, so that `$(POD_IP):9808` works in every cluster.
    pub fn parse(text: &str) -> Result<Self> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            let ip = match host.trim_start_matches('[').trim_end_matches(']') {
                "" => None,
                "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
                address => Some(address.parse().ok()?),
            };
            Some(Self { ip, port: port.parse().ok()? })
        };
        parse().ok_or_else(|| error!(Invalid, "expected IP:PORT or :PORT"))
    }

    pub(super) fn listen(&self) -> Result<tokio::net::TcpListener> {
        let bind = |ip: IpAddr| TcpListener::bind((ip, self.port));
        let bound = match self.ip {
            Some(ip) => bind(ip),
            None => bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into())),
        };
        bound
            .and_then(|listener| listener.set_nonblocking(true).and_then(|()| listener.try_into()))
            .context(format_args!("listen on {self}"))
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ip {
            Some(ip) => SocketAddr::new(ip, self.port).fmt(f),
            None => write!(f, ":{}", self.port),
        }
    }
}
