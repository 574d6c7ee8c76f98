//! Passes connections from the sandbox's own loopback to the Unix socket that leads to the gateway.

use std::io::Result;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::system;

/// Returns the port at which it listens.
pub fn listen(gate: String) -> Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    system::spawn(move || {
        for client in listener.incoming() {
            if client.and_then(|client| relay(client, &gate)).is_err() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    })?;
    Ok(port)
}

fn relay(mut client: TcpStream, gate: &str) -> Result<()> {
    client.set_nodelay(true)?;
    let mut server = UnixStream::connect(gate)?;
    let mut from_client = client.try_clone()?;
    let mut to_server = server.try_clone()?;
    system::spawn(move || {
        let _ = std::io::copy(&mut from_client, &mut to_server);
        let _ = to_server.shutdown(Shutdown::Write);
    })?;
    system::spawn(move || {
        let _ = std::io::copy(&mut server, &mut client);
        let _ = client.shutdown(Shutdown::Both);
    })
}
