//! The netlink requests to the nbd module that `rbd-nbd` may not make for us.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const HEADER_BYTES: usize = 16;
const REQUEST: u16 = 1;
const ACKNOWLEDGE: u16 = 4;
const STATUS_MESSAGE: u16 = 2;

const CONTROL_FAMILY: u16 = 0x10;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;

const NBD_RECONFIGURE: u8 = 3;
const NBD_INDEX: u16 = 1;
const NBD_SIZE_BYTES: u16 = 2;
const NBD_SOCKETS: u16 = 7;
const NBD_BACKEND: u16 = 10;
const NBD_SOCKET_ITEM: u16 = 1;
const NBD_SOCKET_FD: u16 = 1;
const NESTED: u16 = 1 << 15;

pub fn resize(index: u32, cookie: &str, size: u64) -> io::Result<()> {
    reconfigure(index, cookie, (NBD_SIZE_BYTES, &size.to_ne_bytes()))
}

/// Puts `socket` in the place of a dead connection. If the device has none, the kernel drops the socket without an error.
pub fn reconnect(index: u32, cookie: &str, socket: BorrowedFd<'_>) -> io::Result<()> {
    let descriptor = encode(NBD_SOCKET_FD, &socket.as_raw_fd().to_ne_bytes())?;
    reconfigure(index, cookie, (NBD_SOCKETS | NESTED, &encode(NBD_SOCKET_ITEM | NESTED, &descriptor)?))
}

fn reconfigure(index: u32, cookie: &str, change: (u16, &[u8])) -> io::Result<()> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(netlink::GENERIC))?;
    let family = exchange(&socket, (CONTROL_FAMILY, GET_FAMILY), REQUEST, &[(FAMILY_NAME, b"nbd\0")])?;
    let family = family.get(4..).and_then(family_id).ok_or(io::ErrorKind::InvalidData)?;
    let cookie = format!("{cookie}\0");
    let attributes = [(NBD_INDEX, &index.to_ne_bytes()[..]), change, (NBD_BACKEND, cookie.as_bytes())];
    exchange(&socket, (family, NBD_RECONFIGURE), REQUEST | ACKNOWLEDGE, &attributes).map(drop)
}

fn encode(kind: u16, value: &[u8]) -> io::Result<Vec<u8>> {
    let length = u16::try_from(4 + value.len()).map_err(io::Error::other)?;
    let mut attribute = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    attribute.resize(attribute.len().next_multiple_of(4), 0);
    Ok(attribute)
}

/// Returns the reply without its header.
fn exchange(
    socket: &OwnedFd,
    (family, command): (u16, u8),
    flags: u16,
    attributes: &[(u16, &[u8])],
) -> io::Result<Vec<u8>> {
    let version = 1;
    let mut body = vec![command, version, 0, 0];
    for (kind, value) in attributes {
        body.extend(encode(*kind, value)?);
    }
    let length = u32::try_from(HEADER_BYTES + body.len()).map_err(io::Error::other)?;
    let sequence_and_port = [0; 8];
    let message =
        [&length.to_ne_bytes()[..], &family.to_ne_bytes(), &flags.to_ne_bytes(), &sequence_and_port, &body].concat();
    net::send(socket, &message, SendFlags::empty())?;

    let mut reply = [0; 4096];
    let (received, _) = net::recv(socket, &mut reply[..], RecvFlags::empty())?;
    let body = reply.get(HEADER_BYTES..received).ok_or(io::ErrorKind::InvalidData)?;
    match body.first_chunk().map(|&code| i32::from_ne_bytes(code)) {
        Some(code @ ..0) if reply[4..6] == STATUS_MESSAGE.to_ne_bytes() => {
            Err(io::Error::from_raw_os_error(code.saturating_neg()))
        }
        _ => Ok(body.to_vec()),
    }
}

fn family_id(mut attributes: &[u8]) -> Option<u16> {
    loop {
        let field = |offset| attributes.get(offset..)?.first_chunk().map(|&bytes| u16::from_ne_bytes(bytes));
        if field(2)? == FAMILY_ID {
            return field(4);
        }
        attributes = attributes.get(usize::from(field(0)?).max(4).next_multiple_of(4)..)?;
    }
}
