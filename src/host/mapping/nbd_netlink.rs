//! Sends netlink requests to the kernel's nbd module, for changes that the driver cannot leave to rbd-nbd.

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

/// A generic netlink request.
struct NetlinkRequest<'a> {
    family: u16,
    command: u8,
    flags: u16,
    /// The type and the value of each attribute.
    attributes: &'a [(u16, &'a [u8])],
}

pub fn resize(index: u32, cookie: &str, size: u64) -> io::Result<()> {
    reconfigure(index, cookie, NBD_SIZE_BYTES, &size.to_ne_bytes())
}

/// Replaces a dead connection of the device with `socket`. If the device has no dead connection, the kernel drops the
/// socket without an error.
pub fn reconnect(index: u32, cookie: &str, socket: BorrowedFd<'_>) -> io::Result<()> {
    let descriptor = encode(NBD_SOCKET_FD, &socket.as_raw_fd().to_ne_bytes())?;
    let item = encode(NBD_SOCKET_ITEM | NESTED, &descriptor)?;
    reconfigure(index, cookie, NBD_SOCKETS | NESTED, &item)
}

/// Changes one attribute of an nbd device. The kernel refuses the change unless the device has this cookie.
fn reconfigure(index: u32, cookie: &str, attribute: u16, value: &[u8]) -> io::Result<()> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(netlink::GENERIC))?;
    let lookup = NetlinkRequest {
        family: CONTROL_FAMILY,
        command: GET_FAMILY,
        flags: REQUEST,
        attributes: &[(FAMILY_NAME, b"nbd\0")],
    };
    let reply = exchange(&socket, &lookup)?;
    let family = reply.get(4..).and_then(family_id).ok_or(io::ErrorKind::InvalidData)?;

    let cookie = format!("{cookie}\0");
    let attributes = [(NBD_INDEX, &index.to_ne_bytes()[..]), (attribute, value), (NBD_BACKEND, cookie.as_bytes())];
    let change =
        NetlinkRequest { family, command: NBD_RECONFIGURE, flags: REQUEST | ACKNOWLEDGE, attributes: &attributes };
    exchange(&socket, &change)?;
    Ok(())
}

/// Encodes a netlink attribute: its length, its type, and its value padded to a multiple of four bytes.
fn encode(kind: u16, value: &[u8]) -> io::Result<Vec<u8>> {
    let length = u16::try_from(4 + value.len()).map_err(io::Error::other)?;
    let mut attribute = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    attribute.resize(attribute.len().next_multiple_of(4), 0);
    Ok(attribute)
}

/// Sends the request, and returns the reply without its netlink header.
fn exchange(socket: &OwnedFd, request: &NetlinkRequest<'_>) -> io::Result<Vec<u8>> {
    let NetlinkRequest { family, command, flags, attributes } = *request;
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
    if reply[4..6] == STATUS_MESSAGE.to_ne_bytes()
        && let Some(&code) = body.first_chunk()
    {
        let code = i32::from_ne_bytes(code);
        if code < 0 {
            return Err(io::Error::from_raw_os_error(code.saturating_neg()));
        }
    }
    Ok(body.to_vec())
}

/// Finds the ID of a netlink family in the attributes of a reply to `GET_FAMILY`.
fn family_id(mut attributes: &[u8]) -> Option<u16> {
    loop {
        let length = u16_at(attributes, 0)?;
        let kind = u16_at(attributes, 2)?;
        if kind == FAMILY_ID {
            return u16_at(attributes, 4);
        }
        let padded_length = usize::from(length).max(4).next_multiple_of(4);
        attributes = attributes.get(padded_length..)?;
    }
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    let field = bytes.get(offset..)?.first_chunk()?;
    Some(u16::from_ne_bytes(*field))
}
