//! The gateway's settings.

use std::path::PathBuf;

/// How a gateway runs.
#[derive(Clone)]
#[non_exhaustive]
pub struct GatewayConfig {
    /// The address to listen on.
    pub host: String,
    /// 0 picks a free port.
    pub port: u16,
    /// The SQLite file.
    pub db_path: PathBuf,
    /// Reaches inference only.
    pub api_key: Option<String>,
    /// Reaches everything.
    pub admin_key: Option<String>,
    /// Lets a session's URL stand in for its key, for whoever makes session ids that cannot be guessed.
    #[doc(hidden)]
    pub secret_session_urls: bool,
    /// Model calls past this many get a 503.
    pub max_calls_in_flight: usize,
    /// Seconds that calls in flight get to finish at shutdown.
    pub drain_timeout: f64,
}

impl Default for GatewayConfig {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 9090,
            db_path: "traces.db".into(),
            api_key: None,
            admin_key: None,
            secret_session_urls: false,
            max_calls_in_flight: 8192,
            drain_timeout: 30.0,
        }
    }
}
