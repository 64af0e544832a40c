use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use genai::adapter::AdapterKind;
use serde::Deserialize;

use super::Model;
use super::provider::{self, Provider};
use crate::message::{Error, Result, from_file, nearest};

/// The name of the model for an agent that declares none.
pub(super) const DEFAULT: &str = "default";

/// A provider's name, protocol and usual address, and whether it wants a key there.
type Known = (&'static str, AdapterKind, &'static str, bool);

const PROVIDERS: [Known; 5] = [
    ("openai", AdapterKind::OpenAI, "https://api.openai.com/v1", true),
    ("anthropic", AdapterKind::Anthropic, "https://api.anthropic.com", true),
    ("ollama", AdapterKind::OpenAI, "http://localhost:11434/v1", false),
    ("vllm", AdapterKind::OpenAI, "http://localhost:8000/v1", false),
    ("llamacpp", AdapterKind::OpenAI, "http://localhost:8080/v1", false),
];

/// The models that agents can name: any `PROVIDER/MODEL`, and the names that you give.
///
/// The providers are `openai`, `anthropic`, `ollama`, `vllm` and `llamacpp`. Each takes its key from
/// `<PROVIDER>_API_KEY`, and another address from `<PROVIDER>_BASE_URL`.
///
/// ```
/// let models = tapebus::chat::Models::from_toml(r#"
///     default.model = "anthropic/claude-sonnet-4-5"
///     cheap = { model = "vllm/qwen3", url = "http://gpu.example:8000/v1", stream = false }
/// "#)?;
/// # Ok::<(), tapebus::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Models {
    named: BTreeMap<String, Named>,
    client: Arc<OnceLock<Result<genai::Client>>>,
}

#[derive(Clone)]
enum Named {
    Configured(Configuration),
    Own(Arc<dyn Model>),
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"a table such as { model = "openai/gpt-4o" }"#)]
struct Configuration {
    model: String,
    #[serde(alias = "base_url")]
    url: Option<String>,
    #[serde(alias = "api_key_env")]
    key_env: Option<String>,
    stream: Option<bool>,
    max_tokens: Option<u32>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Models {
    /// The file that `TAPEBUS_MODELS` names, if it names one, with `TAPEBUS_MODEL` as the default.
    pub fn from_env() -> Result<Self> {
        let mut models =
            variable("TAPEBUS_MODELS").map(Self::load).transpose()?.unwrap_or_default();
        if let Some(model) = variable("TAPEBUS_MODEL") {
            let named = models.named.get(&model).cloned();
            let plain = Named::Configured(Configuration { model, ..Configuration::default() });
            models.named.insert(DEFAULT.into(), named.unwrap_or(plain));
        }
        Ok(models)
    }

    /// Reads a file, as [`Models::from_toml`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        from_file(path.as_ref(), Self::from_toml)
    }

    /// Reads a table for each name: `model`, and if need be `url`, `key_env`, `stream` and
    /// `max_tokens`. With a `url`, the only key that is sent is that in the variable `key_env`.
    pub fn from_toml(text: &str) -> Result<Self> {
        let tables: BTreeMap<String, Configuration> = crate::message::from_toml(text)?;
        for (name, table) in &tables {
            // It may be the key itself, so the error does not quote it.
            if table
                .key_env
                .iter()
                .flat_map(|name| name.chars())
                .any(|letter| !matches!(letter, 'A'..='Z' | '0'..='9' | '_'))
            {
                return Err(Error::Invalid(format!(
                    "{name}.key_env: expected the name of a variable, such as MY_API_KEY"
                )));
            }
            provider_of(&table.model)
                .map_err(|error| error.within(format_args!("{name}.model")))?;
        }
        let named = tables.into_iter().map(|(name, table)| (name, Named::Configured(table)));
        Ok(Self { named: named.collect(), ..Self::default() })
    }

    /// Adds a model of your own. The name `default` serves agents that declare none.
    pub fn with(mut self, name: &str, model: impl Model + 'static) -> Self {
        self.named.insert(name.into(), Named::Own(Arc::new(model)));
        self
    }

    /// The model of this name, with its key from the environment.
    pub fn get(&self, name: &str) -> Result<Arc<dyn Model>> {
        let configuration =
            match self.named.get(name) {
                Some(Named::Own(model)) => return Ok(model.clone()),
                Some(Named::Configured(configuration)) => configuration.clone(),
                None if name.contains('/') => {
                    Configuration { model: name.into(), ..Configuration::default() }
                }
                None if name == DEFAULT => return Err(Error::Invalid(
                    "no model is set: give the agent one, name a `default` in its registry, or with none of its own set TAPEBUS_MODEL"
                        .into(),
                )),
                None => {
                    let known: Vec<&String> = self.named.keys().collect();
                    return Err(Error::Invalid(format!(
                        "model {name:?} is neither PROVIDER/MODEL nor one of {known:?}"
                    )));
                }
            };
        let Configuration { model, url, key_env, stream, max_tokens } = configuration;
        let ((provider, protocol, usual_url, wants_key), model) = provider_of(&model)?;
        let prefix = provider.to_uppercase();
        // The provider's own key goes only where the provider's own variables say.
        let usual_key_env = url.is_none().then(|| format!("{prefix}_API_KEY"));
        let url = url.or_else(|| variable(&format!("{prefix}_BASE_URL")));
        let needs_key = key_env.is_some() || (wants_key && url.is_none());
        let key_env = key_env.or(usual_key_env);
        let key = key_env.as_deref().and_then(variable);
        if let Some(key_env) = key_env.filter(|_| needs_key && key.is_none()) {
            return Err(Error::Invalid(format!("model {name:?} needs a key: set {key_env}")));
        }
        Ok(Arc::new(Provider {
            client: self.client.get_or_init(provider::client).clone()?,
            protocol,
            model: model.into(),
            url: base_url(url.as_deref().unwrap_or(usual_url), protocol)?,
            key,
            streams: stream.unwrap_or(true),
            max_tokens,
        }))
    }
}

fn provider_of(name: &str) -> Result<(Known, &str)> {
    let (provider, model) =
        name.split_once('/').filter(|(_, model)| !model.is_empty()).ok_or_else(|| {
            Error::Invalid(format!(
                "expected PROVIDER/MODEL, such as openai/gpt-4o, found {name:?}"
            ))
        })?;
    let known = PROVIDERS.into_iter().find(|(known, ..)| *known == provider).ok_or_else(|| {
        let nearest =
            nearest(provider, PROVIDERS.into_iter().map(|(known, ..)| known)).unwrap_or_default();
        Error::Invalid(format!(
            "unknown provider `{provider}`; the nearest known one is `{nearest}`"
        ))
    })?;
    Ok((known, model))
}

/// Anthropic's own clients take an address without the version, and OpenAI's one with it.
fn base_url(given: &str, protocol: AdapterKind) -> Result<String> {
    let url = given.trim_end_matches('/');
    if !reqwest::Url::parse(url).is_ok_and(|url| ["http", "https"].contains(&url.scheme())) {
        return Err(Error::Invalid("a model's address must start with http:// or https://".into()));
    }
    Ok(format!(
        "{url}{}",
        if protocol == AdapterKind::Anthropic && !url.ends_with("/v1") { "/v1/" } else { "/" }
    ))
}
