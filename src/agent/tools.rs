use serde::Serialize;

use super::{Handler, Kit, boxed};
use crate::bus::Delivery;
use crate::message::{Failure, Json, Message};

/// Something that a handler or its model can call. Each call is a durable step.
///
/// Unless it is [read-only](Tool::read_only), a retry cannot call it with new arguments in place of
/// a call that an earlier attempt made.
#[derive(Clone, Serialize)]
pub struct Tool {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) parameters: Json,
    #[serde(skip)]
    is_read_only: bool,
    /// `None` for a tool that another agent offers.
    #[serde(skip)]
    pub(crate) work: Option<Handler>,
}

impl Tool {
    /// A tool that runs in the agent's own process. The schema that a model sees comes from `A`.
    ///
    /// ```
    /// #[derive(serde::Deserialize, schemars::JsonSchema)]
    /// struct Refund {
    ///     /// The order's number.
    ///     order: u64,
    /// }
    ///
    /// let refund = tapebus::Tool::new("refund", "Refunds an order", async |refund: Refund, step| {
    ///     Ok(format!("refunded order {} under key {}", refund.order, step.key()))
    /// });
    /// ```
    #[cfg(feature = "models")]
    pub fn new<A, R, F>(
        name: &str,
        description: &str,
        work: impl Fn(A, Delivery) -> F + Send + Sync + 'static,
    ) -> Self
    where
        A: serde::de::DeserializeOwned + schemars::JsonSchema,
        R: Serialize,
        F: Future<Output = Result<R, Failure>> + Send + 'static,
    {
        Self::remote::<A>(name, description).run_by(move |step| {
            let running = step.payload().map(|arguments| work(arguments, step));
            async move { Json::new(&running?.await?).map_err(Failure::unstorable) }
        })
    }

    /// A tool that another agent offers, as the capability of this name.
    #[cfg(feature = "models")]
    pub fn remote<A: schemars::JsonSchema>(name: &str, description: &str) -> Self {
        Self::with_schema(name, description, Self::schema_of::<A>())
    }

    /// Providers differ in what they make of references and of `$schema`, so it has neither.
    #[cfg(feature = "models")]
    pub(crate) fn schema_of<T: schemars::JsonSchema>() -> Json {
        let settings = schemars::generate::SchemaSettings::draft2020_12()
            .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None));
        Json::of(&settings.into_generator().into_root_schema_for::<T>())
    }

    /// A tool that another agent offers, with a JSON Schema for its arguments.
    pub fn with_schema(name: &str, description: &str, parameters: Json) -> Self {
        Self {
            name: name.into(),
            description: description.into(),
            parameters,
            is_read_only: false,
            work: None,
        }
    }

    /// Runs it in the agent's own process. The step's payload is the arguments.
    pub fn run_by<F>(self, work: impl Fn(Delivery) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Json, Failure>> + Send + 'static,
    {
        Self { work: Some(boxed(work)), ..self }
    }

    /// Says that it changes nothing.
    pub fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    pub(crate) fn call_with(&self, arguments: Json) -> Message {
        Message { read_only: self.is_read_only, ..Message::tool_call(&self.name, arguments) }
    }
}

impl Delivery {
    /// Calls one of the agent's tools, or else whoever offers the capability of this name.
    pub async fn call_tool(&self, name: &str, arguments: impl Into<Json>) -> Result<Json, Failure> {
        let Some(tool) = self.tools().iter().find(|tool| tool.name == name) else {
            return Ok(self.request(Message::tool_call(name, arguments)).await?);
        };
        let call = tool.call_with(arguments.into());
        match &tool.work {
            Some(work) => self.step_as(call, async |step| Ok(work(step).await?.result)).await,
            None => Ok(self.request(call).await?),
        }
    }

    pub(crate) fn tools(&self) -> &[Tool] {
        self.kit().map_or(&[], |kit: &Kit| &kit.tools)
    }
}
