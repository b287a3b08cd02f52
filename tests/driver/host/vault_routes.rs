//! Tests of reaching a real Vault through a standby server's redirect and through a proxy.

use std::io::{BufRead, BufReader, Read, Write, copy};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;

use serde_json::json;

use crate::support::*;

/// Starts a server on loopback that passes the header lines and the connection of each request to `answer`. Returns the
/// server's address.
fn serve(answer: impl Fn(Vec<String>, TcpStream) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(&stream);
            let head: Vec<_> =
                (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            reader.read_exact(&mut vec![0; length.unwrap_or(0)]).unwrap();
            answer(head, stream);
        }
    });
    address
}

fn target(head: &[String]) -> &str {
    head[0].split(' ').nth(1).unwrap()
}

#[test]
fn the_redirect_of_a_vault_standby_server_is_followed() {
    let lab = Lab::new();
    let Some(vault) = Vault::for_lab(&lab) else { return };
    let (mut entry, active) = (vault.entry("vault"), vault.address.clone());
    let standby = serve(move |head, mut stream| {
        let fields = format!("location: {active}{}\r\nconnection: close\r\ncontent-length: 0", target(&head));
        write!(stream, "HTTP/1.1 307 Temporary Redirect\r\n{fields}\r\n\r\n").unwrap();
    });
    entry["vaultAddress"] = format!("http://{standby}").into();
    lab.write_kms(&json!({"v": entry}));
    let id = lab.driver().new_volume(lab.request("v", MIB, &encrypted("v")));
    assert_eq!(vault.names(), [id]);
}

#[test]
fn vault_is_reached_through_the_proxy_of_the_environment_where_that_proxy_applies() {
    let lab = Lab::new();
    let Some(vault) = Vault::for_lab(&lab) else { return };
    let (sender, seen) = mpsc::channel();
    let proxy = serve(move |head, mut client| {
        let server = TcpStream::connect(target(&head)).unwrap();
        sender.send(head.join("\n")).unwrap();
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
            thread::spawn(move || copy(&mut from, &mut to));
        }
    });
    lab.write_kms(&json!({"v": vault.entry("vault")}));
    for (variable, exceptions, is_used) in
        [("HTTPS_PROXY", "example.test", true), ("HTTPS_PROXY", "192.0.2.0/24", false), ("HTTP_PROXY", "", false)]
    {
        let driver = lab.driver_with(|command| {
            command.env(variable, format!("http://user:word@{proxy}")).env("NO_PROXY", exceptions);
        });
        driver.new_volume(lab.request(&format!("{variable} {exceptions}"), MIB, &encrypted("v")));
        let heads: String = seen.try_iter().collect();
        assert_eq!(heads.contains("Basic dXNlcjp3b3Jk"), is_used, "{heads}");
    }
}
